// The bytes that a strided tensor covers.
#pragma once
#include <cstdint>
#include <vector>

namespace tw {

class View {
 public:
  struct Dim {
    int64_t size, stride_bytes;
  };

  View(int64_t address, int64_t itemsize, std::vector<Dim> dims);

  bool dense() const { return outer_.empty(); }

  // Whether one contiguous stretch of the view holds all of [address, address + bytes).
  bool contains(int64_t address, int64_t bytes) const {
    if (address < begin_ || address > end_ - bytes) return false;
    return dense() || search(outer_.size(), address - begin_, bytes);
  }

 private:
  struct Level : Dim {
    int64_t inner_bytes;  // the extent of all the levels below
  };
  bool search(int levels, int64_t offset, int64_t bytes) const;

  int64_t begin_, end_;
  std::vector<Level> outer_;  // by rising stride, without what is contiguous
};

}  // namespace tw
