// Each kind of step, as a function of a frame.
#pragma once

#include <string>
#include <utility>

#include "program.h"

namespace dgm::executor {

inline Step allocate(Ref ref) {
  return [ref = std::move(ref)](Frame& frame) { frame.slots[ref.slot] = frame.allocate(ref); };
}

inline Step release(int slot) {
  return [slot](Frame& frame) { frame.slots[slot].reset(); };
}

// A launch's arguments as 8-byte words, some of which are addresses. A narrower parameter reads the low bytes.
struct Arguments {
  using Words = c10::SmallVector<int64_t, 128>;

  std::vector<int64_t> words;
  std::vector<std::pair<size_t, Ref>> pointers;

  Words filled(const Frame& frame) const {
    Words result(words.begin(), words.end());
    for (const auto& [index, ref] : pointers) result[index] = reinterpret_cast<int64_t>(frame.address(ref));
    return result;
  }
};

inline Step kernel(int64_t function, unsigned blocks, unsigned threads, unsigned shared_bytes, Arguments arguments) {
  return [=, arguments = std::move(arguments)](Frame& frame) {
    Arguments::Words words = arguments.filled(frame);
    c10::SmallVector<void*, 128> parameters;
    for (int64_t& word : words) parameters.push_back(&word);
    driver.check(driver.launch_kernel(reinterpret_cast<void*>(function), blocks, 1, 1, threads, 1, 1, shared_bytes,
                                      frame.stream(), parameters.data(), nullptr));
  };
}

// The record's second word is the stream: see `Call` in csrc/runtime/types.h.
inline Step binding(int64_t function, std::string name, Arguments arguments) {
  return [=, arguments = std::move(arguments)](Frame& frame) {
    Arguments::Words record = arguments.filled(frame);
    record[1] = reinterpret_cast<int64_t>(frame.stream());
    const char* error = reinterpret_cast<const char* (*)(const void*)>(function)(record.data());
    TORCH_CHECK(!error, "CUDA refused ", name, ": ", error);
  };
}

struct GemmShape {
  bool transpose_a, transpose_b;
  int m, n, k, lead_a, lead_b;
  float beta;
  int compute_type;
};

inline Step gemm(GemmShape s, Ref a, Ref b, Ref c) {
  return [=](Frame& frame) {
    constexpr int kFloat32 = 0, kDefaultAlgorithm = -1;
    const float alpha = 1;
    void* handle = frame.blas_handle();
    const int status = driver.gemm(handle, s.transpose_a, s.transpose_b, s.m, s.n, s.k, &alpha, frame.address(a),
                                   kFloat32, s.lead_a, frame.address(b), kFloat32, s.lead_b, &s.beta, frame.address(c),
                                   kFloat32, s.m, s.compute_type, kDefaultAlgorithm);
    TORCH_CHECK(!status, "cuBLAS failed with status ", status, " on m=", s.m, ", n=", s.n, ", k=", s.k);
  };
}

// The stride of an axis of one value means nothing.
inline bool lies_as(const at::Tensor& tensor, const Ref& ref) {
  if (tensor.sizes() != at::IntArrayRef(ref.sizes) || tensor.scalar_type() != ref.dtype) return false;
  for (size_t axis = 0; axis < ref.sizes.size(); ++axis) {
    if (ref.sizes[axis] > 1 && tensor.strides()[axis] != ref.strides[axis]) return false;
  }
  return reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
}

inline Step aten(c10::OperatorHandle op, std::vector<c10::IValue> constants, std::vector<std::pair<size_t, Ref>> tensors,
                 std::vector<Ref> results, bool exact) {
  return [=](Frame& frame) {
    std::vector<c10::IValue> stack = constants;
    for (const auto& [index, ref] : tensors) stack[index] = frame.tensor(ref);
    op.callBoxed(stack);
    for (size_t i = 0; i < results.size(); ++i) {
      const Ref& ref = results[i];
      if (ref.slot < 0) continue;
      at::Tensor result = std::move(stack[i]).toTensor();
      frame.slots[ref.slot] = !exact || lies_as(result, ref) ? std::move(result) : frame.allocate(ref).copy_(result);
    }
  };
}

}  // namespace dgm::executor
