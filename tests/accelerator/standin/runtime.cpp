// Memory that the host cannot read, and streams whose work runs only when somebody waits for it.
#include "runtime.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>
#include <unistd.h>

#include <cstring>
#include <deque>
#include <map>

namespace standin {

Mutex mutex;
State states[kDevices];

struct Queue {
  std::deque<std::function<void()>> work;
  uint64_t done = 0;
  bool is_running = false;
  int64_t collectives = 0;
  uint64_t end() const { return done + is_running + work.size(); }
};

namespace {

constexpr size_t kLongestQueue = 1 << 16;
constexpr uintptr_t kUnreadable = uintptr_t{1} << 62;  // No process has such an address, so reading it crashes.
constexpr int kGarbage = 0xFF;                         // NaN, in every floating-point type.

struct Allocation {
  std::shared_ptr<Block> block;
  c10::Stream stream;
  bool is_recorded = false;
};

// Never destroyed, since tensors may outlive static objects.
auto& queues = *new std::map<std::pair<int, c10::StreamId>, Queue>;
auto& pinned = *new std::map<const char*, std::shared_ptr<Block>>;
c10::StreamId last_stream = 0;
thread_local c10::DeviceIndex current_device = 0;
thread_local c10::StreamId current_streams[kDevices] = {};

c10::DeviceIndex checked(c10::DeviceIndex device) {
  TORCH_CHECK(device < kDevices, "invalid device ordinal");
  return device < 0 ? current_device : device;
}

Queue& queue_of(c10::Stream stream) {
  return queues[{stream.device_index(), stream.id()}];
}

void run_until(Queue& queue, uint64_t position) {
  c10::InferenceMode without_autograd;
  c10::impl::ForceDispatchKeyGuard plain(c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
                                         c10::autograd_dispatch_keyset | c10::default_excluded_set);
  while (queue.done < position) {
    if (queue.is_running) {  // Another thread is in a collective.
      mutex.while_released([] { usleep(100); });
      continue;
    }
    auto work = std::move(queue.work.front());
    queue.work.pop_front();
    queue.is_running = true;
    auto finish = c10::make_scope_exit([&] { queue.is_running = false, queue.done++; });
    work();
  }
}

// torch's allocators hand freed memory to the next kernel of the stream that allocated it, whoever else still reads it.
void free_on_device(void* context) {
  std::lock_guard lock(mutex);
  std::unique_ptr<Allocation> allocation(static_cast<Allocation*>(context));
  states[allocation->stream.device_index()].bytes -= allocation->block->size;
  if (!allocation->is_recorded && allocation->block.use_count() > 1) {
    queue_of(allocation->stream).work.push_back([weak = std::weak_ptr(allocation->block)] {
      if (auto block = weak.lock()) std::memset(block->data, kGarbage, block->size);
    });
  }
}

void free_pinned(void* address) {
  std::lock_guard lock(mutex);
  pinned.erase(static_cast<char*>(address));
}

struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    std::lock_guard lock(mutex);
    State& state = states[current_device];
    bool is_full = state.capacity && state.bytes + static_cast<int64_t>(size) > state.capacity;
    bool fails = size && (++state.allocations == state.failing_allocation || is_full);
    TORCH_CHECK_WITH(OutOfMemoryError, !fails, "standin out of memory. Tried to allocate ", size, " bytes");
    state.peak_bytes = std::max(state.peak_bytes, state.bytes += size);
    auto* allocation = new Allocation{std::make_shared<Block>(size), current_stream(current_device)};
    auto address = reinterpret_cast<uintptr_t>(allocation->block->data) | kUnreadable;
    return {reinterpret_cast<void*>(address), allocation, free_on_device, c10::Device(kType, current_device)};
  }
  void copy_data(void*, const void*, size_t) const override { TORCH_CHECK(false, "standin has no raw copies"); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr& pointer, c10::Stream stream) override { record_stream(pointer, stream); }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = states[checked(device)].bytes;
    stats.allocated_bytes[0].peak = states[checked(device)].peak_bytes;
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex device) override {
    states[checked(device)].peak_bytes = states[checked(device)].bytes;
  }
};

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    std::lock_guard lock(mutex);
    auto block = std::make_shared<Block>(size);
    pinned[block->data] = block;
    return {block->data, block->data, free_pinned, c10::Device(c10::kCPU)};
  }
  void copy_data(void* target, const void* source, size_t size) const override { std::memcpy(target, source, size); }
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return {kType, current_device}; }
  void setDevice(c10::Device device) const override { current_device = checked(device.index()); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current_device = device.index(); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kType, std::exchange(current_device, checked(device.index()))};
  }

  c10::Stream getStream(c10::Device device) const override { return current_stream(device.index()); }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, {kType, checked(device.index())});
  }
  c10::Stream getNewStream(c10::Device device, int) const override {
    std::lock_guard lock(mutex);
    return c10::Stream(c10::Stream::UNSAFE, {kType, checked(device.index())}, ++last_stream);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    auto before = current_stream(stream.device_index());
    current_streams[stream.device_index()] = stream.id();
    return before;
  }
  bool queryStream(const c10::Stream& stream) const override {
    std::lock_guard lock(mutex);
    return has_reached(event_on(stream));
  }
  void synchronizeStream(const c10::Stream& stream) const override { synchronize(stream); }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    std::lock_guard lock(mutex);
    states[checked(device)].synchronizations++;
    for (auto& [key, queue] : queues) {
      if (key.first == checked(device)) run_until(queue, queue.end());
    }
  }
  void recordDataPtrOnStream(const c10::DataPtr& pointer, const c10::Stream& stream) const override {
    record_stream(pointer, stream);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    std::lock_guard lock(mutex);
    delete static_cast<Event*>(std::exchange(*event, new Event(event_on(stream))));
  }
  void block(void* event, const c10::Stream& stream) const override {
    std::lock_guard lock(mutex);
    if (event) wait_event(stream, *static_cast<Event*>(event));
  }
  bool queryEvent(void* event) const override {
    std::lock_guard lock(mutex);
    return !event || has_reached(*static_cast<Event*>(event));
  }
  void synchronizeEvent(void* handle) const override {
    std::lock_guard lock(mutex);
    if (auto* event = static_cast<Event*>(handle)) {
      states[event->device].synchronizations++;
      standin::run_until(*event);
    }
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

}  // namespace

Block::Block(size_t size) : data(static_cast<char*>(::operator new(size, std::align_val_t{64}))), size(size) {
  std::memset(data, kGarbage, size);
}

Block::~Block() {
  ::operator delete(data, std::align_val_t{64});
}

c10::Stream current_stream(c10::DeviceIndex device) {
  return c10::Stream(c10::Stream::UNSAFE, {kType, checked(device)}, current_streams[checked(device)]);
}

void enqueue(c10::Stream stream, std::function<void()> work) {
  std::lock_guard lock(mutex);
  Queue& queue = queue_of(stream);
  queue.work.push_back(std::move(work));
  if (queue.work.size() > kLongestQueue) run_until(queue, queue.end() - kLongestQueue);
}

void synchronize(c10::Stream stream) {
  std::lock_guard lock(mutex);
  states[stream.device_index()].synchronizations++;
  run_until(queue_of(stream), queue_of(stream).end());
}

void wait_stream(c10::Stream waiter, c10::Stream other) {
  std::lock_guard lock(mutex);
  wait_event(waiter, event_on(other));
}

Event event_on(c10::Stream stream) {
  Queue& queue = queue_of(stream);
  return {&queue, queue.end(), stream.device_index(), queue.collectives};
}

void wait_event(c10::Stream stream, Event event) {
  std::lock_guard lock(mutex);
  count_collective(stream, event.collectives);
  enqueue(stream, [event] { run_until(event); });
}

void run_until(Event event) {
  run_until(*event.queue, event.position);
}

// Asking makes a little progress, so that a loop which polls comes to an end.
bool has_reached(const Event& event) {
  std::lock_guard lock(mutex);
  bool is_done = event.queue->done >= event.position;
  run_until(*event.queue, std::min(event.position, event.queue->done + 1));
  return is_done;
}

void count_collective(c10::Stream stream, int64_t number) {
  queue_of(stream).collectives = std::max(queue_of(stream).collectives, number);
}

c10::Allocator* allocator() {
  static auto* allocator = new DeviceAllocator;
  return allocator;
}

c10::Allocator* pinned_allocator() {
  static auto* allocator = new PinnedAllocator;
  return allocator;
}

std::shared_ptr<Block> block_of(const c10::DataPtr& pointer) {
  auto* allocation = pointer.cast_context<Allocation>(free_on_device);
  return allocation ? allocation->block : std::make_shared<Block>(0);
}

std::shared_ptr<Block> pinned_block_at(const void* address) {
  std::lock_guard lock(mutex);
  auto after = pinned.upper_bound(static_cast<const char*>(address));
  if (after == pinned.begin()) return nullptr;
  auto& block = std::prev(after)->second;
  return address < block->data + block->size ? block : nullptr;
}

void record_stream(const c10::DataPtr& pointer, c10::Stream) {
  if (auto* allocation = pointer.cast_context<Allocation>(free_on_device)) allocation->is_recorded = true;
}

}  // namespace standin

extern "C" standin::State* standin_state(int device) {
  return &standin::states[device];
}
