"""Fine-tuning distilgpt2 on Python's help topics, cut down to what one core can repeat often.

Only the last block's feed-forward layers learn, through LoRA (Hu et al., 2021). So all before them is computed once,
and a sample is one token with its context. The model chooses only among the tokens that occur in the text.
"""

import torch
from torch import nn
from torch.nn import functional

from covey.cli.demo.corpus import load_corpus

MODEL, CONTEXT, RANK = "distilbert/distilgpt2", 128, 16


class Adapted(nn.Module):
    """A frozen layer in bf16, plus a product of two thin matrices."""

    def __init__(self, layer):
        super().__init__()
        inputs, outputs = layer.weight.shape
        self._weight, self._bias = layer.weight.T.bfloat16().contiguous(), layer.bias.detach()
        self.down, self.up = nn.Linear(inputs, RANK, bias=False), nn.Linear(RANK, outputs, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, states):
        return functional.linear(states.bfloat16(), self._weight) + self._bias + self.up(self.down(states))


class FineTuning:
    batch_size = 64

    @torch.no_grad()
    def __init__(self):
        from transformers import AutoModel, AutoTokenizer

        tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL).requires_grad_(False)
        corpus = load_corpus(None)
        texts = [tokenizer(text.decode(), verbose=False).input_ids for text in (corpus.training, corpus.held_out)]
        vocabulary = torch.tensor(sorted({*texts[0], *texts[1]}))
        self._training, self._held_out = (_samples(model, torch.tensor(text), vocabulary) for text in texts)
        last = model.h[-1]
        self._layers, self._norms = (last.mlp.c_fc, last.mlp.c_proj), (last.ln_2, model.ln_f)
        # Centring changes no probability, and keeps the logits small enough for bf16.
        head = model.wte.weight[vocabulary]
        self._head = (head - head.mean(0)).bfloat16()

    def new_model(self):
        return nn.Sequential(Adapted(self._layers[0]), nn.GELU("tanh"), Adapted(self._layers[1]))

    def loss(self, model, size, generator):
        states, labels = self._training
        chosen = torch.randint(len(states), (size,), generator=generator)
        return self._cross_entropy(model, states[chosen], labels[chosen])

    @torch.no_grad()
    def held_out_loss(self, model):
        return self._cross_entropy(model, *self._held_out).item()

    def is_hidden_matrix(self, name, weight):
        return True

    def _cross_entropy(self, model, states, labels):
        before, after = self._norms
        logits = functional.linear(after(states + model(before(states))).bfloat16(), self._head)
        return functional.cross_entropy(logits.float(), labels)


def _samples(model, tokens, vocabulary):
    """What enters the last feed-forward layers at each token, and the next token's place in the vocabulary."""
    windows, states = tokens.unfold(0, CONTEXT + 1, CONTEXT), []
    with model.h[-1].ln_2.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0].flatten(0, 1))):
        for batch in windows[:, :-1].split(8):
            model(batch, use_cache=False)
    return torch.cat(states), torch.searchsorted(vocabulary, windows[:, 1:].flatten())
