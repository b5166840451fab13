// What a GPU's driver would provide: memory, streams and counters.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Stream.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>

namespace at {
class Tensor;
}

namespace standin {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int kDevices = 4;

// Python reads and writes this as `State`, field by field.
struct State {
  int64_t synchronizations, bytes_to_host, bytes_to_device, kernels, allocations, bytes, peak_bytes;
  int64_t capacity;            // Zero for no limit.
  int64_t failing_allocation;  // The value of `allocations` at which one fails, if not zero.
  int64_t lacks_float64, rounds_up;
};

// The host's memory behind a device's, or pinned memory. Queued work keeps it alive.
struct Block {
  explicit Block(size_t size);
  ~Block();
  char* data;
  size_t size;
};

struct Queue;

struct Event {
  Queue* queue;
  uint64_t position;
  c10::DeviceIndex device;
  int64_t collectives;  // The number of the newest collective that is sure to run before it.
};

// Guards everything. A thread that waits, for another or for other ranks, must let the rest go on.
class Mutex {
 public:
  void lock() { inner.lock(), depth++; }
  void unlock() { depth--, inner.unlock(); }
  void while_released(const std::function<void()>& wait) {
    int held = depth;
    for (int level = 0; level < held; level++) unlock();
    wait();
    for (int level = 0; level < held; level++) lock();
  }

 private:
  std::recursive_mutex inner;
  int depth = 0;
};

extern Mutex mutex;
extern State states[kDevices];

c10::Stream current_stream(c10::DeviceIndex device);
void enqueue(c10::Stream stream, std::function<void()> work);
void synchronize(c10::Stream stream);
void wait_stream(c10::Stream waiter, c10::Stream other);
Event event_on(c10::Stream stream);
void wait_event(c10::Stream stream, Event event);
void run_until(Event event);
bool has_reached(const Event& event);
void count_collective(c10::Stream stream, int64_t number);

c10::Allocator* allocator();
c10::Allocator* pinned_allocator();
std::shared_ptr<Block> block_of(const c10::DataPtr& pointer);
std::shared_ptr<Block> pinned_block_at(const void* address);
void record_stream(const c10::DataPtr& pointer, c10::Stream stream);
at::Tensor on_host(const at::Tensor& tensor);

}  // namespace standin
