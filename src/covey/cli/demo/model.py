"""A small transformer that predicts the next byte."""

import hashlib

import torch
from torch import Tensor, nn
from torch.nn import functional

CONTEXT = 32
_WIDTH, _HEADS, _LAYERS = 64, 4, 2
_HELD_OUT_WINDOWS = 512
_TEMPERATURE = 0.6


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.to_heads = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH))
        self.from_heads = nn.Linear(_WIDTH, _WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH), nn.ReLU(), nn.Linear(3 * _WIDTH, _WIDTH)
        )

    def forward(self, states: Tensor, bias: Tensor) -> Tensor:
        query, key, value = self.to_heads(states).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(query, key, value, attn_mask=bias)
        states = states + self.from_heads(heads.transpose(1, 2).flatten(2))
        return torch.add(states, self.feed_forward(states))


class ByteTransformer(nn.Module):
    """Attention fades with distance (ALiBi), which learns to spell much sooner than position embeddings do."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, _WIDTH)
        nn.init.normal_(self.embedding.weight, std=0.3)
        self.blocks = nn.ModuleList(_Block() for _ in range(_LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 256))
        distance = torch.arange(CONTEXT)[:, None] - torch.arange(CONTEXT)
        slopes = 1.5 * 0.35 ** torch.arange(_HEADS).view(1, -1, 1, 1)
        self._attention_bias = (-slopes * distance).masked_fill(distance < 0, -torch.inf)

    def forward(self, tokens: Tensor) -> Tensor:
        states, length = self.embedding(tokens), tokens.shape[1]
        for block in self.blocks:
            states = block(states, self._attention_bias[..., :length, :length])
        logits: Tensor = self.head(states)
        return logits

    def loss(self, windows: Tensor) -> Tensor:
        """The mean cross-entropy, in nats a byte."""
        windows = windows.long()
        return functional.cross_entropy(self(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())

    @torch.no_grad()
    def held_out_loss(self, text: bytes) -> float:
        windows = windows_of(text)[::CONTEXT]
        return self.loss(windows[:: -(-len(windows) // _HELD_OUT_WINDOWS)]).item()

    @torch.no_grad()
    def generate(self, length: int) -> str:
        tokens = list(b".\n")
        for _ in range(length):
            logits = self(torch.tensor([tokens[-CONTEXT:]]))[0, -1]
            tokens.append(int(torch.multinomial((logits / _TEMPERATURE).softmax(0), 1)))
        return bytes(tokens[-length:]).decode(errors="replace")

    def stages(self) -> tuple[nn.Module, nn.Module]:
        """Its two halves."""
        first, second = (_Biased(block, self._attention_bias) for block in self.blocks)
        return nn.Sequential(self.embedding, first), nn.Sequential(second, self.head)


class _Biased(nn.Module):
    def __init__(self, block: nn.Module, bias: Tensor) -> None:
        super().__init__()
        self.block, self._bias = block, bias

    def forward(self, states: Tensor) -> Tensor:
        result: Tensor = self.block(states, self._bias)
        return result


def hash_weights(model: nn.Module) -> str:
    """Hash the weights themselves, so that the verdict does not rest on covey's own account."""
    return hashlib.sha256(b"".join(weight.detach().numpy().tobytes() for weight in model.parameters())).hexdigest()


def windows_of(text: bytes) -> Tensor:
    """Every run of `CONTEXT` bytes with the byte that follows it, one a row."""
    return torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, CONTEXT + 1, 1)
