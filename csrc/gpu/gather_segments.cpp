#include "plans.h"
#include "tiles.h"

namespace fused_ops::gpu {

void gather_segments(Call& call, const Segments& job) {
  constexpr int64_t kBlock = 1024;  // elements that a program copies in one step
  // That many programs take one step each in a segment of the mean length.
  const int64_t parts = ceil_div(job.size * job.inner, job.count * kBlock);
  // Segments begin anywhere, so alignment would gain nothing.
  Launch(*call.gpu(), "gather_segments.gather_segments")
      .unaligned({job.out, job.source, job.starts, job.offsets, job.increments})
      .integers({job.count, parts, job.size, job.length, job.inner})
      .integers({job.increments.row_stride, job.increments.col_stride})
      .set("BLOCK", kBlock)
      .warps(4)
      .run(job.planes * job.count * parts);
}

}  // namespace fused_ops::gpu
