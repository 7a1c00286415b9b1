// A CUDA device for torch's CPU build. Its memory is the host's, and its ops run the CPU's kernels.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <set>

namespace {

const c10::Device HOST(c10::kCPU), GPU(c10::kCUDA, 0);

struct Memory final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    return {data, data, &c10::free_cpu, GPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} memory;

// One device with one stream, on which all work is done at once.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::Device exchangeDevice(c10::Device) const override { return GPU; }
  c10::Device getDevice() const override { return GPU; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::Stream getStream(c10::Device) const override { return c10::Stream(c10::Stream::DEFAULT, GPU); }
  c10::Stream getDefaultStream(c10::Device) const override { return getStream(GPU); }
  c10::Stream exchangeStream(c10::Stream) const override { return getStream(GPU); }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};

struct CUDAHooks final : at::CUDAHooksInterface {
  CUDAHooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::detail::createCPUGenerator(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};

c10::DataPtr borrowed(const c10::Storage& storage, c10::Device device) {
  auto release = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
  return {storage.mutable_data(), new c10::Storage(storage), release, device};
}

void copy_shape(const at::Tensor& to, const at::Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

// The same memory, as a tensor of that device.
at::Tensor seen_from(c10::Device device, const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.device() == device) return tensor;
  const auto& old = tensor.storage();
  auto data = tensor._is_zerotensor() ? c10::DataPtr(nullptr, device) : borrowed(old, device);
  c10::Storage storage({}, old.nbytes(), std::move(data), c10::GetAllocator(device.type()), true);
  c10::DispatchKeySet keys(device.is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::CUDA);
  if (tensor._is_zerotensor()) keys = keys.add(c10::DispatchKey::ZeroTensor);
  auto seen = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
  copy_shape(seen, tensor);
  seen._set_conj(tensor.is_conj());
  seen._set_neg(tensor.is_neg());
  return seen;
}

template <class Function>
c10::IValue each_tensor(const c10::IValue& value, Function function) {
  if (value.isTensor()) return function(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const auto& item : value.toListRef()) list.push_back(each_tensor(item, function));
  return list;
}

at::Generator& generator() {
  static auto own = at::detail::createCPUGenerator();
  return own;
}

void swap_generators() {
  auto hosts = at::detail::getDefaultCPUGenerator();
  auto state = hosts.get_state();
  hosts.set_state(generator().get_state());
  generator().set_state(state);
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const auto& name = schema.name();
  const auto& returns = schema.returns();
  const c10::DispatchKeySet cpu(c10::DispatchKey::CPU);
  bool is_view = !returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
  if (is_view || name == "aten::set_" || name == "aten::resize_" || name == "aten::is_set_to")
    return op.redispatchBoxed(cpu, stack);

  std::vector<std::pair<at::Tensor, at::Tensor>> written;
  auto given = stack->end() - schema.arguments().size();
  for (const auto& argument : schema.arguments()) {
    bool writes = argument.alias_info() && argument.alias_info()->isWrite();
    bool may_be_hosts = name == "aten::copy_" || (argument.name() == "indices" && given->isList());
    if (given->isDevice()) *given = HOST;
    *given = each_tensor(*given, [&](const at::Tensor& tensor) {
      if (!tensor.defined()) return tensor;
      TORCH_CHECK(
          tensor.is_cuda() || may_be_hosts || (!tensor.dim() && !writes),
          "Expected all tensors to be on the same device, but ", argument.name(), " of ", name, " is on the CPU");
      auto seen = seen_from(HOST, tensor);
      if (writes) written.emplace_back(tensor, seen);
      return seen;
    });
    ++given;
  }
  {
    // The CPU's kernels call other ops, to which nothing above the device applies.
    c10::impl::ExcludeDispatchKeyGuard below(
        c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
    bool draws = op.hasTag(at::Tag::nondeterministic_seeded);
    if (draws) swap_generators();
    op.redispatchBoxed(cpu, stack);
    if (draws) swap_generators();
  }
  for (const auto& [tensor, seen] : written) {
    if (tensor.storage().data() != seen.storage().data()) {  // the op has resized it
      tensor.storage().set_data_ptr_noswap(borrowed(seen.storage(), GPU));
      tensor.storage().set_nbytes(seen.storage().nbytes());
    }
    if (tensor.sizes() != seen.sizes()) copy_shape(tensor, seen);
  }
  for (auto result = stack->end() - returns.size(); result != stack->end(); ++result)
    *result = each_tensor(*result, [&](const at::Tensor& found) {
      for (const auto& [tensor, seen] : written)
        if (seen.is_same(found)) return tensor;
      return seen_from(GPU, found);
    });
}

}  // namespace

namespace at {
REGISTER_CUDA_HOOKS(CUDAHooks)  // torch looks for this name
}
C10_REGISTER_GUARD_IMPL(CUDA, Guard);
REGISTER_ALLOCATOR(c10::kCUDA, &memory)

extern "C" void run_on_host_too(const char* name) {
  static auto* library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  library->impl(name, torch::CppFunction::makeFromBoxedFunction<run_on_host>());
}

TORCH_LIBRARY(emulated_cuda, library) {
  library.def("on_host", [](const at::Tensor& tensor) { return seen_from(HOST, tensor); });
  library.def("get_rng_state", [] { return generator().get_state(); });
  library.def("set_rng_state", [](const at::Tensor& state) { generator().set_state(state); });
}
