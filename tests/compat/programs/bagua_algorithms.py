"""Algorithms as Bagua's users write them, against its extension interface alone."""

import threading

import bagua.torch_api as bagua
from bagua.torch_api.algorithms import Algorithm, AlgorithmImpl
from bagua.torch_api.algorithms.gradient_allreduce import GradientAllReduceAlgorithmImpl
from bagua.torch_api.bucket import BaguaBucket


class Using(Algorithm):
    def __init__(self, kind, **settings):
        self.kind, self.settings, self.rank = kind, settings, bagua.get_rank()

    def reify(self, process_group):
        return self.kind(process_group, **self.settings)


class SignVote(AlgorithmImpl):
    """Python operations before and after a built-in one."""

    def tensors_to_buckets(self, tensors, do_flatten):
        members = [tensor for group in tensors for tensor in group]
        return [BaguaBucket(members[:3], "late", do_flatten, 16), BaguaBucket(members[3:], "early", do_flatten)]

    def init_operations(self, bagua_ddp, bucket):
        def take_signs(name):
            for tensor in bucket.tensors:
                tensor.grad.sign_()

        def halve(name):
            for tensor in [bucket.backend_tensor] if bucket.flatten else bucket.tensors:
                (tensor if bucket.flatten else tensor.bagua_getter_closure()).div_(2)

        bucket.clear_ops()
        bucket.append_python_op(take_signs, group=self.process_group)
        bucket.append_centralized_synchronous_op(average=False, group=self.process_group)
        bucket.append_python_op(halve)


class Weights(AlgorithmImpl):
    """The base of those that send the weights, in one bucket."""

    def __init__(self, process_group, **settings):
        super().__init__(process_group)
        self.settings = settings

    def init_tensors(self, bagua_ddp):
        name = bagua_ddp.bagua_module_name
        self.weights = [weight.ensure_bagua_tensor(key, name) for key, weight in bagua_ddp.bagua_build_params()]
        return self.weights

    def tensors_to_buckets(self, tensors, do_flatten):
        self.bucket = BaguaBucket(self.weights, flatten=do_flatten, name="weights")
        return [self.bucket]

    def init_backward_hook(self, bagua_ddp):
        return lambda name, parameter: None

    def init_post_backward_hook(self, bagua_ddp):
        return lambda: None

    def release(self):
        for weight in self.weights:
            weight.bagua_mark_communication_ready()

    def exchange(self, bagua_ddp):
        self.release()
        bagua_ddp._bagua_backend.wait_pending_comm_ops()


class Gossip(Weights):
    """On every second step, from the first. It chooses its hooks anew each time."""

    def init_operations(self, bagua_ddp, bucket):
        mean = bucket.flattened_tensor().ensure_bagua_tensor("mean")
        self.operation = bucket.append_decentralized_synchronous_op(peer_weight=mean, **self.settings)

    def init_forward_pre_hook(self, bagua_ddp):
        return (lambda inputs: self.release()) if bagua_ddp.bagua_train_step_counter % 2 else lambda inputs: None

    def init_post_backward_hook(self, bagua_ddp):
        def adopt_mean():
            bagua.get_backend(bagua_ddp.bagua_module_name).wait_pending_comm_ops()
            self.operation.copy_back_peer_weight(self.bucket.backend_bucket)

        return adopt_mean if bagua_ddp.bagua_train_step_counter % 2 else lambda: None


class Ring(Weights):
    def init_operations(self, bagua_ddp, bucket):
        self.state = [bucket.flattened_tensor().to_bagua_tensor(name) for name in ("own", "left", "right")]
        bucket.append_low_precision_decentralized_synchronous_op(*self.state, **self.settings)

    def init_post_optimizer_step_hook(self, bagua_ddp):
        return lambda optimizer: self.exchange(bagua_ddp)


class Background(Weights):
    def init_operations(self, bagua_ddp, bucket):
        self.operation = bucket.append_asynchronous_model_average_op("all")
        self.rounds = threading.Semaphore(0)

    def init_forward_pre_hook(self, bagua_ddp):
        return lambda inputs: self.operation.lock_weight()

    def init_post_backward_hook(self, bagua_ddp):
        return self.operation.unlock_weight

    def keep_averaging(self, bagua_ddp):
        while self.operation.get_status():
            self.exchange(bagua_ddp)
            self.rounds.release()


class SumsFromTheThirdStep(GradientAllReduceAlgorithmImpl):
    def init_tensors(self, bagua_ddp):
        self.model, self.average = bagua_ddp, bagua_ddp.bagua_train_step_counter < 3
        return super().init_tensors(bagua_ddp)

    def need_reset(self):
        return self.model.bagua_train_step_counter == 3
