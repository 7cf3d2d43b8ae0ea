#include "driver.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>
#include <type_traits>

namespace fused_ops::gpu {

void* resolve_in_cuda(const char* name) {
  const char* file = std::string(name).rfind("cu", 0) == 0 ? "libcuda.so.1" : "libtorch_cuda.so";
  void* library = dlopen(file, RTLD_LAZY);
  void* function = library ? dlsym(library, name) : nullptr;
  if (function) return function;
  throw std::runtime_error(std::string("fused_ops runs on NVIDIA's GPUs alone, and found no ") +
                           name + " in " + file);
}

Driver::Driver(Resolver resolve) {
  const auto find = [&](auto& function, const char* name) {
    function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(resolve(name));
  };
  find(error_string, "cuGetErrorString");
  find(init, "cuInit");
  find(device_attribute, "cuDeviceGetAttribute");
  find(memory_info, "cuMemGetInfo_v2");
  find(context_device, "cuCtxGetDevice");
  find(retain_primary_context, "cuDevicePrimaryCtxRetain");
  find(push_context, "cuCtxPushCurrent_v2");
  find(pop_context, "cuCtxPopCurrent_v2");
  find(load_module, "cuModuleLoadData");
  find(module_function, "cuModuleGetFunction");
  find(set_function_attribute, "cuFuncSetAttribute");
  find(launch, "cuLaunchKernelEx");
  find(current_stream, "aoti_torch_get_current_cuda_stream");
  check(init(0));
}

void Driver::check(Status status) const {
  if (status == 0) return;
  const char* text = nullptr;
  error_string(status, &text);
  throw std::runtime_error("CUDA error: " + (text ? text : "number " + std::to_string(status)));
}

}  // namespace fused_ops::gpu
