// Every operator is the CPU's own kernel, queued on a stream and run on the memory behind the device's.
#include <ATen/EmptyTensor.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ExpandUtils.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/strides.h>
#include <torch/library.h>

#include <cstring>
#include <deque>
#include <set>

#include "runtime.h"

namespace standin {
namespace {

using at::Tensor;
using torch::jit::Stack;

const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

// Nothing else here may hold the mutex, since touching a tensor that Python knows can wait for the GIL.
void count(int64_t& counter, int64_t amount = 1) {
  std::lock_guard lock(mutex);
  counter += amount;
}

// Like a GPU's, its state is a seed and a count that moves when a kernel is launched.
struct Generator final : c10::GeneratorImpl {
  explicit Generator(c10::DeviceIndex device) : GeneratorImpl({kType, device}, kKeys) {}
  uint64_t numbers[2] = {c10::default_rng_seed_val, 0};

  at::Generator next() { return at::detail::createCPUGenerator(numbers[0] * 0x9E3779B97F4A7C15 + numbers[1]++); }
  void set_current_seed(uint64_t seed) override { numbers[0] = seed, numbers[1] = 0; }
  uint64_t current_seed() const override { return numbers[0]; }
  uint64_t seed() override { return numbers[0]; }
  void set_offset(uint64_t offset) override { numbers[1] = offset; }
  uint64_t get_offset() const override { return numbers[1]; }
  void set_state(const c10::TensorImpl& state) override { std::memcpy(numbers, state.data(), sizeof numbers); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    Tensor state = at::empty({sizeof numbers}, at::kByte);
    std::memcpy(state.data_ptr(), numbers, sizeof numbers);
    return state.getIntrusivePtr();
  }
  Generator* clone_impl() const override {
    auto* copy = new Generator(device().index());
    std::memcpy(copy->numbers, numbers, sizeof numbers);
    return copy;
  }
};

void resize_storage(const c10::Storage& storage, size_t size) {
  c10::DeviceGuard guard(storage.device());
  auto pointer = allocator()->allocate(size);
  enqueue(current_stream(storage.device().index()), [from = block_of(storage.data_ptr()), to = block_of(pointer)] {
    std::memcpy(to->data, from->data, std::min(from->size, to->size));
  });
  storage.set_data_ptr_noswap(std::move(pointer));
  storage.set_nbytes(size);
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return kDevices; }
  c10::DeviceIndex getCurrentDevice() const override { return current_stream(-1).device_index(); }
  bool isPinnedPtr(const void* address) const override { return pinned_block_at(address) != nullptr; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    resize_storage(storage, size);
  }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return at::make_generator<Generator>(current_stream(device).device_index());
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    static auto& generators = *new std::vector{getNewGenerator(0), getNewGenerator(1), getNewGenerator(2),
                                               getNewGenerator(3)};
    return generators.at(current_stream(device).device_index());
  }
};

c10::Device checked(std::optional<c10::Device> wanted, at::ScalarType dtype) {
  auto device = current_stream(wanted ? wanted->index() : -1).device();
  bool is_double = dtype == at::kDouble || dtype == at::kComplexDouble;
  TORCH_CHECK_TYPE(!is_double || !states[device.index()].lacks_float64, "this device doesn't support float64");
  return device;
}

Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<c10::Layout>,
             std::optional<c10::Device> device, std::optional<bool>, std::optional<c10::MemoryFormat> format) {
  c10::DeviceGuard guard(checked(device, c10::dtype_or_default(dtype)));
  return at::detail::empty_generic(size, allocator(), kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                     std::optional<c10::Layout>, std::optional<c10::Device> device, std::optional<bool>) {
  c10::DeviceGuard guard(checked(device, c10::dtype_or_default(dtype)));
  return at::detail::empty_strided_generic(size, stride, allocator(), kKeys, c10::dtype_or_default(dtype));
}

void reshape_storage(const Tensor& self, c10::IntArrayRef size, c10::IntArrayRef stride) {
  size_t needed = at::detail::computeStorageNbytes(size, stride, self.itemsize(), self.storage_offset());
  if (needed > self.storage().nbytes()) resize_storage(self.storage(), needed);
  self.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride);
}

const Tensor& resize_(const Tensor& self, c10::IntArrayRef size, std::optional<c10::MemoryFormat> format) {
  if (self.sizes() != size) reshape_storage(self, size, c10::contiguous_strides(size));
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return self;
}

Tensor& set_(Tensor& self, c10::Storage storage, int64_t offset, c10::IntArrayRef size, c10::IntArrayRef stride) {
  self.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  self.unsafeGetTensorImpl()->set_storage_offset(offset);
  reshape_storage(self, size, stride.data() ? stride : c10::IntArrayRef(c10::contiguous_strides(size)));
  return self;
}

// As in CUDA, only a copy with dense pinned memory returns at once.
Tensor& copy_(Tensor& self, const Tensor& source, bool non_blocking) {
  TORCH_CHECK(!source.is_meta(), "Cannot copy out of meta tensor; no data!");
  TORCH_CHECK(at::is_expandable_to(source.sizes(), self.sizes()), "cannot copy ", source.sizes(), " to ", self.sizes());
  if (!self.numel()) return self;
  const Tensor &host = self.is_cpu() ? self : source, &device = self.is_cpu() ? source : self;
  auto stream = current_stream(device.device().index());
  State& state = states[stream.device_index()];
  if (!host.is_cpu()) {
    auto other = current_stream(source.device().index());
    if (other != stream) wait_stream(stream, other);
    count(state.kernels);
    enqueue(stream, [to = on_host(self), from = on_host(source)] { to.copy_(from); });
    if (other != stream) wait_stream(other, stream);
    return self;
  }
  auto itemsize = non_blocking ? host.itemsize() : device.itemsize();  // CUDA converts on the other side.
  count(self.is_cpu() ? state.bytes_to_host : state.bytes_to_device, self.numel() * itemsize);
  if (non_blocking && host.is_non_overlapping_and_dense() && pinned_block_at(host.const_data_ptr())) {
    enqueue(stream, [to = on_host(self), from = on_host(source)] { to.copy_(from); });
  } else {
    synchronize(stream);
    (self.is_cpu() ? self : on_host(self)).copy_(source.is_cpu() ? source : on_host(source));
  }
  return self;
}

c10::Scalar item(const Tensor& self) {
  return self.cpu().item();
}

std::tuple<Tensor, Tensor> dropout(const Tensor& input, double p, std::optional<bool> train) {
  double kept = train.value_or(true) ? 1 - p : 1;
  Tensor mask = at::empty_like(input).bernoulli_(kept);
  return {input.mul(mask).mul_(kept ? 1 / kept : 0), mask.to(at::kBool)};
}

// Applies `change` to each tensor of an argument or a result.
c10::IValue map_tensors(const c10::IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  auto list = value.toList().copy();
  for (size_t index = 0; index < list.size(); index++) list.set(index, map_tensors(list.get(index), change));
  return list;
}

Stack map_tensors(Stack values, const std::function<Tensor(const Tensor&)>& change) {
  for (auto& value : values) value = map_tensors(value, change);
  return values;
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

c10::Device common_device(const c10::OperatorHandle& op, const Stack& arguments) {
  std::optional<c10::Device> device;
  map_tensors(arguments, [&](const Tensor& tensor) {
    if (tensor.is_cpu() && !tensor.dim()) return tensor;
    TORCH_CHECK(tensor.device() == device.value_or(tensor.device()), "Expected all tensors to be on the same device, ",
                "but found ", *device, " and ", tensor.device(), " in ", op.schema().name());
    device = tensor.device();
    return tensor;
  });
  return checked(device, at::kFloat);
}

Stack call_on_cpu(const c10::OperatorHandle& op, Stack arguments) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &arguments);
  return arguments;
}

// Stands for other hardware: some results of arithmetic are one unit in the last place larger.
void round_up(const std::string& name, const Tensor& result) {
  static const std::set<std::string> inexact = {"add", "addcdiv", "addcmul", "addmm", "div", "lerp", "mm", "sqrt"};
  auto stem = name.substr(6, name.find_last_not_of('_') - 5);
  if (!inexact.contains(stem) || result.scalar_type() != at::kFloat) return;
  Tensor bits = result.view(at::kInt);
  bits.add_(bits.bitwise_and(3).eq(1).logical_and_(result.isfinite()));
}

bool needs_values(const c10::OperatorHandle& op, const Stack& arguments) {
  if (op.schema().name() != "aten::index") {
    return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output) ||
           op.schema().name() == "aten::nonzero" || op.schema().name() == "aten::masked_select";
  }
  bool has_mask = false;
  map_tensors(arguments[1], [&](const Tensor& index) { return has_mask |= index.scalar_type() == at::kBool, index; });
  return has_mask;
}

void launch(const c10::OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
  if (schema.name().find("aten::index") == 0 || schema.name() == "aten::_index_put_impl_") {
    if (arguments[1].isOptionalTensorList()) {  // Indices may come from the host.
      arguments[1] = map_tensors(arguments[1], [&](const Tensor& t) { return t.to(arguments[0].toTensor().device()); });
    }
  }
  auto device = common_device(op, arguments);
  auto stream = current_stream(device.index());
  count(states[device.index()].kernels);

  Stack written;
  bool has_shapes = std::all_of(schema.returns().begin(), schema.returns().end(), is_written);
  for (size_t index = 0; index < arguments.size(); index++) {
    auto& value = arguments[index];
    const auto& argument = schema.arguments()[index];
    if (argument.name() == "generator") {
      auto generator = value.isNone() ? at::detail::getPrivateUse1Hooks().getDefaultGenerator(device.index())
                                      : value.toGenerator();
      TORCH_CHECK(generator.device().type() == kType, "Expected a 'standin' device type for generator");
      value = generator.get<Generator>()->next();
    }
    if (value.isDevice()) value = c10::Device(c10::kCPU);
    if (is_written(argument)) written.push_back(value);
    has_shapes &= !(argument.is_out() && value.isTensor() && !value.toTensor().numel());
  }

  // The results' shapes come from a trial on zeros, or on the values themselves if they depend on those.
  Stack results = schema.returns().empty() ? Stack() : written;
  bool waits = needs_values(op, arguments);
  if (waits) synchronize(stream);
  if (waits || !has_shapes) {
    results = call_on_cpu(op, map_tensors(arguments, [&](const Tensor& tensor) {
      if (tensor.is_cpu()) return tensor;
      return waits ? on_host(tensor).clone() : at::empty_like(tensor, tensor.options().device(c10::kCPU)).zero_();
    }));
    size_t next = 0;
    for (size_t index = 0; index < results.size(); index++) {
      if (is_written(schema.returns()[index])) {
        const Tensor &trial = results[index].toTensor(), &out = written[next++].toTensor();
        if (out.sizes() != trial.sizes()) reshape_storage(out, trial.sizes(), trial.strides());
        results[index] = out;
      } else {
        results[index] = map_tensors(results[index], [&](const Tensor& trial) {
          return at::empty_like(trial, trial.options().device(device));
        });
      }
    }
  }

  auto for_kernel = [](const Tensor& tensor) { return tensor.is_cpu() ? tensor.clone() : on_host(tensor); };
  enqueue(stream, [op, inputs = map_tensors(arguments, for_kernel), outputs = map_tensors(results, for_kernel),
                   rounds_up = states[device.index()].rounds_up] {
    Stack values = call_on_cpu(op, inputs);
    for (size_t index = 0; index < values.size(); index++) {
      std::deque<Tensor> made;
      map_tensors(values[index], [&](const Tensor& tensor) { return made.emplace_back(tensor); });
      map_tensors(outputs[index], [&](const Tensor& output) {
        if (!is_written(op.schema().returns()[index])) output.copy_(made.front());
        made.pop_front();
        if (rounds_up) round_up(op.schema().name(), output);
        return output;
      });
    }
  });
  stack->insert(stack->end(), results.begin(), results.end());
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<launch>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::SetAllocator(kType, allocator());

  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize_);
  library.impl("set_.source_Storage_storage_offset", set_);
  library.impl("copy_", copy_);
  library.impl("_local_scalar_dense", item);
  library.impl("native_dropout", dropout);
  library.impl("record_stream", [](Tensor& self, c10::Stream stream) { record_stream(self.storage().data_ptr(), stream); });

  // These only describe memory, so torch's own serve any device.
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("is_set_to", at::native::is_set_to);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, c10::Storage)>(at::native::set_));

  // torch's generic forms of these would not reach the fallback.
  for (auto name : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<launch>());
  }
}

}  // namespace

// The same values as a CPU tensor. It keeps the block alive, but not the allocation, which is freed when torch says so.
Tensor on_host(const Tensor& tensor) {
  auto block = tensor.is_cpu() ? pinned_block_at(tensor.const_data_ptr()) : block_of(tensor.storage().data_ptr());
  Tensor host = at::empty({0}, tensor.scalar_type());
  if (!tensor.numel()) return host.resize_(tensor.sizes());
  auto* data = tensor.is_cpu() ? tensor.data_ptr() : block->data + tensor.storage_offset() * tensor.itemsize();
  host = at::from_blob(data, tensor.sizes(), tensor.strides(), [block](void*) {}, host.options());
  host._set_conj(tensor.is_conj());
  host._set_neg(tensor.is_neg());
  return host;
}

}  // namespace standin

extern "C" uint64_t* standin_generator(int device) {
  return at::detail::getPrivateUse1Hooks().getDefaultGenerator(device).get<standin::Generator>()->numbers;
}
