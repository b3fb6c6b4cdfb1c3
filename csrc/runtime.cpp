#include "runtime.h"

#include <exception>
#include <new>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace pylla {
namespace {

constexpr std::size_t kCacheLine = 64;
// Address space only: a page takes memory once a kernel has used it.
constexpr std::size_t kStackBytes = 16 << 20;
// About 20 µs on one core; below that, waking the others costs more than it saves.
constexpr double kParallelMultiplyAdds = 4e5;

std::byte* allocate(std::size_t bytes) {
  return static_cast<std::byte*>(::operator new(bytes, std::align_val_t{kCacheLine}));
}

void release(std::byte* data) { ::operator delete(data, std::align_val_t{kCacheLine}); }

struct Stack {
  std::byte* const base = allocate(kStackBytes);
  std::byte* top = base;
  ~Stack() { release(base); }
};

}  // namespace

int threads_for(double multiply_adds, int threads) {
  return multiply_adds < kParallelMultiplyAdds ? 1 : threads;
}

void run_tasks(Index tasks, int threads, void (*run)(const void*, Index), const void* body) {
  if (threads <= 1 || tasks <= 1) {
    for (Index task = 0; task < tasks; ++task) run(body, task);
    return;
  }
  std::exception_ptr failure;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (Index task = 0; task < tasks; ++task) {
    try {
      run(body, task);
    } catch (...) {
#pragma omp critical(pylla_failure)
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

void prefer_huge_pages([[maybe_unused]] const Array& out) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kPage = 2 << 20;
  std::uintptr_t bytes = out.dtype == Dtype::float32 ? 4 : 8;
  for (int axis = 0; axis < out.ndim; ++axis) bytes *= out.shape[axis];
  const auto start = reinterpret_cast<std::uintptr_t>(out.data);
  const auto first = (start + kPage - 1) / kPage * kPage, end = (start + bytes) / kPage * kPage;
  // Only a hint, so a refusal changes nothing.
  if (first + kPage < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

Allocation::Allocation(std::size_t bytes) {
  thread_local Stack stack;
  if (bytes <= static_cast<std::size_t>(stack.base + kStackBytes - stack.top)) {
    data_ = stack.top;
    top_ = &stack.top;
    stack.top += (bytes + kCacheLine - 1) / kCacheLine * kCacheLine;
  } else {
    data_ = allocate(bytes);
    top_ = nullptr;
  }
}

Allocation::~Allocation() {
  if (top_) {
    *top_ = data_;
  } else {
    release(data_);
  }
}

}  // namespace pylla
