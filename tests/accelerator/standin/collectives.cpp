// A backend of torch.distributed that keeps to what NCCL's documentation promises, and to no more.
#include <c10/core/StreamGuard.h>
#include <fcntl.h>
#include <semaphore.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <deque>
#include <iostream>
#include <map>
#include <thread>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "runtime.h"

namespace standin {
namespace {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using Lists = std::vector<Tensors>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using Clock = std::chrono::steady_clock;

// What a rank shows the others of a communicator, in shared memory.
struct Slot {
  std::atomic<uint64_t> reached;  // How many kernels it has begun. Connecting counts as one.
  sem_t changed;
};

// Streams run only when somebody waits, and here that may be another rank. So a thread runs what others have begun.
struct Communicator {
  Communicator(const std::string& name, int rank, int size, c10::Device device, Clock::duration timeout)
      : rank(rank), size(size), timeout(timeout), stream(c10::impl::VirtualGuardImpl(kType).getNewStream(device)) {
    int file = shm_open(name.c_str(), O_CREAT | O_RDWR, 0600);
    TORCH_CHECK(file >= 0 && !ftruncate(file, size * sizeof(Slot)), "cannot make ", name);
    slots = static_cast<Slot*>(mmap(nullptr, size * sizeof(Slot), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    close(file);
    sem_init(&slots[rank].changed, true, 0);
    slots[rank].reached = 1;
    bool has_met = meet();
    shm_unlink(name.c_str());
    TORCH_CHECK_WITH(DistBackendError, has_met, "not all ranks came to make a communicator");
    std::thread([this] { serve(); }).detach();
  }

  bool meet() const {
    auto is_behind = [this](const Slot& slot) { return slot.reached < slots[rank].reached; };
    for (auto deadline = Clock::now() + timeout; std::any_of(slots, slots + size, is_behind); usleep(100)) {
      if (is_aborted || Clock::now() > deadline) return false;
    }
    return true;
  }

  // A kernel blocks its stream until all ranks run theirs. A failure ends the process, as torch's watchdog does.
  void run(const std::function<void()>& transfer) try {
    slots[rank].reached++;
    for (int other = 0; other < size; other++) sem_post(&slots[other].changed);
    if (meet()) return transfer();
    TORCH_CHECK(is_aborted, "a collective timed out");
  } catch (const std::exception& error) {
    std::cerr << "standin watchdog, rank " << rank << ": " << error.what() << std::endl;
    _exit(134);
  }

  void serve() {
    while (!is_aborted) {
      sem_wait(&slots[rank].changed);
      std::lock_guard lock(mutex);
      auto is_ahead = [this](const Slot& slot) { return slot.reached > slots[rank].reached; };
      while (!launched.empty() && std::any_of(slots, slots + size, is_ahead)) run_until(launched.front());
    }
  }

  const int rank, size;
  Clock::duration timeout;
  const c10::Stream stream;
  Slot* slots;
  std::deque<Event> launched;  // The ends of the kernels that have yet to finish.
  std::atomic<bool> is_aborted = false;
};

// The last kernel that any communicator has launched.
struct Launch {
  Communicator* communicator;
  Event end;
} last_launches[kDevices];

int64_t launches = 0, overlaps = 0, communicators = 0;

// It keeps the tensors until `wait`. From then on, only the waiting stream is safe from their memory's reuse.
struct Work final : c10d::Work {
  Work(Event end, c10::Stream stream, Tensors outputs, Tensors inputs)
      : end(end), stream(stream), outputs(std::move(outputs)), inputs(std::move(inputs)) {}
  ~Work() override {
    for (const auto& tensors : {inputs, is_awaited ? Tensors() : outputs}) {
      for (const auto& tensor : tensors) record_stream(tensor.storage().data_ptr(), stream);
    }
  }
  bool wait(std::chrono::milliseconds = kNoTimeout) override {
    wait_event(current_stream(end.device), end);
    inputs.clear();
    return is_awaited = true;
  }
  void synchronize() override { wait(); }
  bool isCompleted() override { return has_reached(end); }
  Tensors result() override { return outputs; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    c10::StreamGuard guard(stream);
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{stream.device()});
    future->markCompleted(outputs);
    return future;
  }

  Event end;
  c10::Stream stream;
  Tensors outputs, inputs;
  bool is_awaited = false;
};

Tensors joined(const Lists& lists) {
  return lists.empty() ? Tensors() : lists.front();
}

Lists listed(const Tensors& tensors) {
  return tensors.empty() ? Lists() : Lists{tensors};
}

struct Backend final : c10d::Backend {
  Backend(c10::intrusive_ptr<c10d::Backend> gloo, std::string name, Clock::duration timeout)
      : c10d::Backend(gloo->getRank(), gloo->getSize()), gloo(gloo), name(std::move(name)), timeout(timeout) {}

  const std::string getBackendName() const override { return "sccl"; }
  void setTimeout(std::chrono::milliseconds value) override {
    timeout = value;
    for (auto& [peer, communicator] : by_peer) communicator->timeout = value;
  }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return 0; }

  void abort() override {
    std::lock_guard lock(mutex);
    if (!is_closed.exchange(true)) communicators -= by_peer.size();
    for (auto& [peer, communicator] : by_peer) communicator->is_aborted = true;
  }

  void shutdown() override {
    std::lock_guard lock(mutex);
    for (auto& [peer, communicator] : by_peer) standin::synchronize(communicator->stream);
    if (!is_closed.exchange(true)) communicators -= by_peer.size();
  }

#define TRANSFER [=, gloo = gloo](Tensors& out, Tensors& in) mutable

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return launch(tensors, {}, options.asyncOp, TRANSFER { gloo->broadcast(out, options)->wait(); });
  }
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return reducing(tensors, {}, options,
                    [](auto& gloo, auto& out, auto&, auto& how) { return gloo.allreduce(out, how); });
  }
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return reducing(tensors, {}, options,
                    [](auto& gloo, auto& out, auto&, auto& how) { return gloo.reduce(out, how); });
  }
  WorkPtr reduce_scatter(Tensors& outputs, Lists& inputs, const c10d::ReduceScatterOptions& options) override {
    return reducing(outputs, joined(inputs), options, [](auto& gloo, auto& out, auto& in, auto& how) {
      Lists lists{in};
      return gloo.reduce_scatter(out, lists, how);
    });
  }
  WorkPtr _reduce_scatter_base(Tensor& output, Tensor& input, const c10d::ReduceScatterOptions& options) override {
    return reducing({output}, {input}, options, [](auto& gloo, auto& out, auto& in, auto& how) {
      Tensor part = out[0].view(-1), whole = in[0].view(-1);
      return gloo._reduce_scatter_base(part, whole, how);
    });
  }
  WorkPtr allgather(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override {
    return launch(joined(outputs), inputs, options.asyncOp, TRANSFER {
      Lists lists{out};
      gloo->allgather(lists, in)->wait();
    });
  }
  WorkPtr _allgather_base(Tensor& output, Tensor& input, const c10d::AllgatherOptions& options) override {
    return launch({output}, {input}, options.asyncOp, TRANSFER {
      Tensor whole = out[0].view(-1), part = in[0].view(-1).clone();
      gloo->_allgather_base(whole, part)->wait();
    });
  }
  WorkPtr gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    return launch(joined(outputs), inputs, options.asyncOp, TRANSFER {
      Lists lists = listed(out);
      gloo->gather(lists, in, options)->wait();
    });
  }
  WorkPtr scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) override {
    return launch(outputs, joined(inputs), options.asyncOp, TRANSFER {
      Lists lists = listed(in);
      gloo->scatter(out, lists, options)->wait();
    });
  }
  WorkPtr alltoall_base(Tensor& output, Tensor& input, std::vector<int64_t>& received, std::vector<int64_t>& sent,
                        const c10d::AllToAllOptions& options) override {
    return launch({output}, {input}, options.asyncOp,
                  TRANSFER { gloo->alltoall_base(out[0], in[0], received, sent)->wait(); });
  }
  WorkPtr send(Tensors& tensors, int peer, int /* tag */) override {
    return launch({}, tensors, true, TRANSFER { gloo->send(in, peer, 0)->wait(); }, peer);
  }
  WorkPtr recv(Tensors& tensors, int peer, int /* tag */) override {
    return launch(tensors, {}, true, TRANSFER { gloo->recv(out, peer, 0)->wait(); }, peer);
  }
  WorkPtr barrier(const c10d::BarrierOptions&) override {
    auto work = launch({at::empty({1}, at::device(kType))}, {}, false, [](Tensors&, Tensors&) {});
    standin::synchronize(current_stream(-1));
    return work;
  }

  // DTensor's functional collectives come this way.
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    return _allgather_base(only(outputs), only(inputs), options);
  }
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    return _reduce_scatter_base(only(outputs), only(inputs), options);
  }

 private:
  static Tensor& only(Tensors& tensors) {
    TORCH_CHECK(tensors.size() == 1, "sccl cannot coalesce");
    return tensors[0];
  }

  template <typename Options, typename Call>
  WorkPtr reducing(const Tensors& outputs, const Tensors& inputs, Options options, Call call) {
    using Op = c10d::ReduceOp;
    TORCH_CHECK(options.reduceOp <= Op::MAX, "sccl has only SUM, AVG, PRODUCT, MIN and MAX");
    int divisor = options.reduceOp == Op::AVG ? size_ : 1;
    if (options.reduceOp == Op::AVG) options.reduceOp = Op::SUM;
    return launch(outputs, inputs, options.asyncOp, TRANSFER {
      call(*gloo, out, in, options)->wait();
      if (divisor > 1) out[0].div_(divisor);
    });
  }

  // The first call blocks the host until all have made it. Each pair that sends and receives has a communicator too.
  Communicator& communicator_for(int peer, c10::Device device) {
    if (!by_peer.contains(peer)) {
      auto* made = peer < 0 ? new Communicator(name, rank_, size_, device, timeout)
                            : new Communicator(c10::str(name, "-", std::min(rank_, peer), "-", std::max(rank_, peer)),
                                               rank_ > peer, 2, device, timeout);
      std::lock_guard lock(mutex);
      by_peer[peer] = made;
      communicators++;
    }
    TORCH_CHECK(by_peer[peer]->stream.device() == device, "a rank must keep to one device, not use ", device);
    return *by_peer[peer];
  }

  WorkPtr launch(const Tensors& outputs, const Tensors& inputs, bool is_async,
                 std::function<void(Tensors&, Tensors&)> transfer, int peer = -1) {
    TORCH_CHECK_WITH(DistBackendError, !is_closed, "the communicator was aborted or shut down");
    auto device = (outputs.empty() ? inputs : outputs).front().device();
    auto for_kernel = [&](Tensors tensors) {
      for (auto& tensor : tensors) {
        TORCH_CHECK_VALUE(tensor.device() == device && device.type() == kType, "Tensors must be on one standin device");
        TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(), "Tensors must be contiguous");
        tensor = on_host(tensor);
      }
      return tensors;
    };
    std::function<void()> kernel = [transfer, out = for_kernel(outputs), in = for_kernel(inputs)]() mutable {
      transfer(out, in);
    };
    Communicator& own = communicator_for(peer, device);

    std::lock_guard lock(mutex);
    wait_stream(own.stream, current_stream(device.index()));
    Launch previous = last_launches[device.index()];
    overlaps += event_on(own.stream).collectives < previous.end.collectives;
    count_collective(own.stream, ++launches);
    // The device has room for one such kernel at a time. So ranks that launch them in different orders deadlock.
    enqueue(own.stream, [&own, previous, kernel] {
      if (previous.communicator) run_until(previous.end);
      mutex.while_released([&] { own.run(kernel); });
      own.launched.pop_front();
    });
    Event end = own.launched.emplace_back(event_on(own.stream));
    last_launches[device.index()] = {&own, end};
    sem_post(&own.slots[own.rank].changed);
    auto work = c10::make_intrusive<Work>(end, own.stream, outputs, inputs);
    if (!is_async) work->wait();
    return work;
  }

  c10::intrusive_ptr<c10d::Backend> gloo;
  std::string name;
  Clock::duration timeout;
  std::map<int, Communicator*> by_peer;  // Never freed, since their threads and kernels may outlive this.
  std::atomic<bool> is_closed = false;
};

}  // namespace
}  // namespace standin

extern "C" void standin_add_backend(c10d::ProcessGroup* group, const char* name, int64_t milliseconds) {
  auto timeout = std::chrono::milliseconds(milliseconds);
  auto backend = c10::make_intrusive<standin::Backend>(group->getBackend(c10::kCPU), name, timeout);
  group->setBackend(standin::kType, c10d::ProcessGroup::CUSTOM, backend);
}

extern "C" int64_t standin_overlaps() {
  return standin::overlaps;
}

extern "C" int64_t standin_communicators() {
  return standin::communicators;
}
