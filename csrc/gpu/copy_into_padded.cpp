#include "launch.h"
#include "plans.h"

namespace fused_ops::gpu {
namespace {

constexpr size_t kCopies = 6, kCounts = 3;  // that one launch takes; a batch seldom has more
constexpr int64_t kBlock = 2048;            // words that a program copies in one step

bool is_in_words(const Runs& runs) {
  const auto addresses =
      reinterpret_cast<intptr_t>(runs.to) | reinterpret_cast<intptr_t>(runs.from);
  return (addresses | runs.length | runs.spacing) % 4 == 0;
}

}  // namespace

void copy_into_padded(Call& call, const std::vector<Runs>& copies,
                      const std::vector<Count>& counts) {
  const bool in_words = std::all_of(copies.begin(), copies.end(), is_in_words);
  const Dtype word = in_words ? Dtype::Int32 : Dtype::UInt8;
  const int64_t width = size_of(word);
  // A slot that is left over is given an address that it never uses, so one binary serves all.
  void* const unused = reinterpret_cast<void*>(uintptr_t{256});
  for (size_t turn = 0; turn * kCopies < copies.size() || turn * kCounts < counts.size(); ++turn) {
    Launch launch(*call.gpu(), "copy_into_padded.copy_into_padded");
    int64_t longest = 1;
    for (size_t at = turn * kCopies; at < (turn + 1) * kCopies; ++at) {
      const Runs runs = at < copies.size() ? copies[at] : Runs{unused, unused, 0, width, width};
      launch.begin_tuple().unaligned({{runs.to, word}, {runs.from, word}});
      launch.integers({runs.bytes / width, runs.length / width, runs.spacing / width}).end_tuple();
      longest = std::max(longest, runs.bytes / width);
    }
    for (size_t at = turn * kCounts; at < (turn + 1) * kCounts; ++at) {
      const bool is_used = at < counts.size();
      launch.begin_tuple().unaligned({{is_used ? counts[at].place : unused, Dtype::Int64}});
      launch.integers({is_used ? counts[at].value : 0, is_used}).end_tuple();
    }
    launch.set("BLOCK", kBlock).warps(8).run(ceil_div(longest, kBlock));
  }
}

}  // namespace fused_ops::gpu
