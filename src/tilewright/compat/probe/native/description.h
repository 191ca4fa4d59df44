// Writes an op's values as JSON. A tensor is {"t": [dtype, is on the GPU, sizes, strides]}.
#pragma once

#include <ATen/core/TensorBase.h>
#include <ATen/core/ivalue.h>

#include <charconv>
#include <cstring>
#include <string_view>
#include <vector>

namespace tw {

// Nearly every op is described, so this keeps its buffer, and does without std::string's calls.
class Description {
 public:
  bool on_gpu = false;

  std::string_view text() const { return {buffer_.data(), size_}; }
  void clear() { size_ = 0, on_gpu = false; }

  [[gnu::always_inline]] Description& operator<<(std::string_view part) {
    std::memcpy(room(part.size()), part.data(), part.size());
    return size_ += part.size(), *this;
  }

  template <class Values>
  void list(const Values& values) {
    *this << "[";
    for (const auto& value : values) add(value), *this << ",";
    size_ -= !values.empty();
    *this << "]";
  }

 private:
  [[gnu::always_inline]] char* room(size_t bytes) {
    if (size_ + bytes > buffer_.size()) buffer_.resize(2 * (size_ + bytes));
    return buffer_.data() + size_;
  }

  void add(int64_t number) {
    char* first = room(kMostDigits);
    size_ += std::to_chars(first, first + kMostDigits, number).ptr - first;
  }

  void add(const c10::IValue& value) {
    if (value.isTensor()) add_tensor(*value.unsafeToTensorImpl());
    else if (value.isBool()) *this << (value.toBool() ? "true" : "false");
    else if (value.isInt() && std::abs(value.toInt()) < kLargestKept) add(value.toInt());
    else if (value.isInt()) *this << "\"large\"";
    else if (value.isList()) list(value.toListRef());
    else *this << "null";
  }

  void add_tensor(const c10::TensorImpl& tensor) {
    // Asking a subclass for its shape would run Python. The ops that it makes are seen in turn.
    const bool plain = tensor.has_storage() && !tensor.is_python_dispatch() &&
                       !tensor.has_symbolic_sizes_strides() && !tensor.is_nested() &&
                       !tensor.key_set().has(c10::DispatchKey::Functionalize);
    if (!plain) return void(*this << "null");
    const bool here = tensor.key_set().has_backend(c10::BackendComponent::CUDABit);
    on_gpu |= here;
    *this << "{\"t\":[\"" << c10::toString(tensor.dtype().toScalarType());
    if (here) *this << "\",true,";
    else *this << "\",false,";
    list(tensor.sizes()), *this << ",", list(tensor.strides()), *this << "]}";
  }

  // Formulas need strides and group counts. A step number would only make every call distinct.
  static constexpr int64_t kLargestKept = 1 << 14;
  static constexpr size_t kMostDigits = 20;

  std::vector<char> buffer_;
  size_t size_ = 0;
};

}  // namespace tw
