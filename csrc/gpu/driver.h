// The few functions of the CUDA driver that we call. They are found when the first GPU is used, so
// the package builds and loads without CUDA. Names, numbers and layouts are those of cuda.h.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fused_ops::gpu {

using Handle = void*;  // of a context, a module, a function or a stream
using Status = int;    // 0 is success

constexpr Status kCooperativeLaunchTooLarge = 720;

enum DeviceAttribute {
  kMultiprocessors = 16,
  kL2Bytes = 38,
  kMajorCapability = 75,
  kMinorCapability = 76,
};

enum FunctionAttribute { kMaxDynamicSharedBytes = 8 };

struct LaunchAttribute {
  enum Id { kCooperative = 2, kOverlapsPredecessor = 6 } id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned num_attributes;
};

// Gives the address of the function of that name.
using Resolver = void* (*)(const char* name);

// Looks in the driver's library, and in torch's for the current stream.
void* resolve_in_cuda(const char* name);

struct Driver {
  explicit Driver(Resolver resolve);

  // Throws the driver's own words for a failure.
  void check(Status status) const;

  Status (*error_string)(Status, const char**);
  Status (*init)(unsigned flags);
  Status (*device_attribute)(int*, DeviceAttribute, int device);
  Status (*memory_info)(size_t* free, size_t* total);
  Status (*context_device)(int*);
  Status (*retain_primary_context)(Handle*, int device);
  Status (*push_context)(Handle);
  Status (*pop_context)(Handle*);
  Status (*load_module)(Handle*, const void* image);
  Status (*module_function)(Handle*, Handle module, const char* symbol);
  Status (*set_function_attribute)(Handle, FunctionAttribute, int);
  Status (*launch)(const LaunchConfig*, Handle function, void** parameters, void** extra);
  Status (*current_stream)(int32_t device, Handle*);
};

}  // namespace fused_ops::gpu
