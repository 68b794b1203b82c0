// Memory that is used again. The system allocator hands large blocks back after every step, and
// faulting their pages in again would cost a third of the step.
#pragma once

#include <algorithm>
#include <cstddef>
#include <new>
#include <vector>
#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace fastlife {

class Block {
 public:
  explicit Block(std::size_t size = 0) : size(size), data(::operator new(size, alignment())) {
#if defined(__linux__)
    if (size >= kHugePage) madvise(data, size, MADV_HUGEPAGE);  // the kernels stride across many pages
#endif
  }
  ~Block() { ::operator delete(data, alignment()); }
  Block(const Block&) = delete;

  const std::size_t size;
  void* const data;

 private:
  static constexpr std::size_t kHugePage = 2 << 20;
  std::align_val_t alignment() const { return std::align_val_t(size >= kHugePage ? kHugePage : 64); }
};

// Holds at most a quarter more than was ever in use at once. Callers hold the GIL.
class Pool {
 public:
  Block* take(std::size_t size) {
    auto best = idle_.rend();  // of equal blocks, the last one given back is the warmest
    for (auto i = idle_.rbegin(); i != idle_.rend(); ++i)
      if ((*i)->size >= size && (*i)->size < 2 * size && (best == idle_.rend() || (*i)->size < (*best)->size)) best = i;
    Block* block = best == idle_.rend() ? new Block(size) : *best;
    if (best == idle_.rend()) held_ += size;
    else idle_.erase(std::next(best).base());
    used_ += block->size;
    peak_ = std::max(peak_, used_);
    trim(peak_ + peak_ / 4);
    return block;
  }

  void give_back(Block* block) {
    used_ -= block->size;
    idle_.push_back(block);
    trim(used_ + kMostIdle);
  }

 private:
  static constexpr std::size_t kMostIdle = 1 << 30;

  void trim(std::size_t limit) {
    for (; held_ > limit && !idle_.empty(); idle_.erase(idle_.begin())) {
      held_ -= idle_.front()->size;
      delete idle_.front();
    }
  }

  std::vector<Block*> idle_;  // oldest first
  std::size_t used_ = 0, held_ = 0, peak_ = 0;
};

}  // namespace fastlife
