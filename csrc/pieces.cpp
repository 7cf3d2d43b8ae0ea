#include "pieces.h"

#include <cstring>

#include "parallel.h"

namespace fused_ops {
namespace {

// Word is unsigned, so that sums wrap as torch's do.
template <class Word>
void copy_adding(const Piece& piece) {
  const auto [from_bytes, to_bytes, count, stride, increment, word_bytes] = piece;
  const Word* from = reinterpret_cast<const Word*>(from_bytes);
  Word* to = reinterpret_cast<Word*>(to_bytes);
  if (!from) {
    for (int64_t i = 0; i < count; ++i) to[i * stride] = Word(increment);
  } else {
    for (int64_t i = 0; i < count; ++i) to[i * stride] = Word(from[i * stride] + Word(increment));
  }
}

void copy_piece(const Piece& piece) {
  if (piece.from && piece.increment == 0 && piece.stride == 1) {
    std::memcpy(piece.to, piece.from, piece.count * piece.word_bytes);
    return;
  }
  switch (piece.word_bytes) {
    case 8:
      return copy_adding<uint64_t>(piece);
    case 4:
      return copy_adding<uint32_t>(piece);
    case 2:
      return copy_adding<uint16_t>(piece);
    default:
      return copy_adding<uint8_t>(piece);
  }
}

void copy_on_cpu(const Pieces& pieces) {
  // In a large source each piece begins with a miss of the cache and of the TLB. Its head is
  // fetched this many pieces early, and the hardware then follows the rest.
  constexpr int64_t kAhead = 4, kHeadBytes = 512, kLineBytes = 64;
  int64_t words = 0;
  for (const Piece& piece : pieces) words += piece.count;
  const int64_t count = pieces.size(), tasks = num_tasks(words);
  // Attributes differ in size, so tasks take turns at short runs of pieces.
  constexpr int64_t kRun = 16;
  for_each_task(tasks, [&](int64_t task) {
    for (int64_t first = task * kRun; first < count; first += tasks * kRun) {
      for (int64_t place = first; place < std::min(first + kRun, count); ++place) {
        const Piece& later = pieces[std::min(place + kAhead, count - 1)];
        const int64_t head = later.from ? std::min(later.count * later.word_bytes, kHeadBytes) : 0;
        for (int64_t at = 0; at < head; at += kLineBytes) __builtin_prefetch(later.from + at);
        copy_piece(pieces[place]);
      }
    }
  });
}

}  // namespace

void copy_pieces(Call& call, const Tensor& like, const Pieces& pieces) {
  if (pieces.empty()) return;
  call.gpu() ? gpu::copy_pieces(call, like, pieces) : copy_on_cpu(pieces);
}

}  // namespace fused_ops
