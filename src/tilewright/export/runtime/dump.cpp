// The debug option: each launch's arguments, before and after it, as files that numpy reads.
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "state.h"

namespace tw {
namespace {

// numpy has no bfloat16 and no 8-bit floats, so those are written as their bits.
std::string numpy_type(const std::string& dtype) {
  if (dtype == "bool") return "|b1";
  if (dtype == "bfloat16") return "<u2";
  const int bits = atoi(dtype.c_str() + dtype.find_first_of("0123456789"));
  if (bits <= 8) return dtype == "int8" ? "|i1" : "|u1";
  return std::string("<") + dtype[0] + std::to_string(bits / 8);
}

void write_file(const std::string& path, const std::string& content) {
  FILE* file = fopen(path.c_str(), "wb");
  const bool written = file && fwrite(content.data(), 1, content.size(), file) == content.size();
  if ((file && fclose(file)) || !written)
    throw Error{TW_BAD_ARGUMENT, "cannot write " + path + ": " + strerror(errno)};
}

std::string listed(const int64_t* numbers, int64_t count) {
  std::string text = "(";
  for (int64_t i = 0; i < count; i++) text += std::to_string(numbers[i]) + ",";
  return text + ")";
}

void gather(std::string& out, const char* from, const tw_value& value, int axis, int itemsize) {
  if (axis == value.rank) return void(out.append(from, itemsize));
  for (int64_t i = 0; i < value.shape[axis]; i++)
    gather(out, from + i * value.strides[axis] * itemsize, value, axis + 1, itemsize);
}

std::string as_npy(Call& call, const tw_value& value) {
  const std::string type = numpy_type(value.dtype);
  const int itemsize = atoi(type.c_str() + 2);
  std::string header = "{'descr': '" + type +
                       "', 'fortran_order': False, 'shape': " + listed(value.shape, value.rank) +
                       "}";
  header.resize((header.size() + 74) / 64 * 64 - 11, ' ');
  header += '\n';
  std::string out = std::string("\x93NUMPY\x01\x00", 8) + char(header.size() & 255) +
                    char(header.size() >> 8) + header;
  int64_t extent = 1;
  for (int axis = 0; axis < value.rank; axis++) {
    if (!value.shape[axis]) return out;
    extent += (value.shape[axis] - 1) * value.strides[axis];
  }
  std::string memory(extent * itemsize, 0);
  call.copy_with_host(Ptr(memory.data()), Ptr(value.data), memory.size());
  gather(out, memory.data(), value, 0, itemsize);
  return out;
}

}  // namespace

void Call::dump(const char* kernel, bool after, List<Named> arguments) {
  if (instance_.dump_folder.empty() || lane_->captured || timing_) return;
  thread_local int launch;
  if (!after) launch = instance_.dumps++;
  char number[16];
  snprintf(number, sizeof number, "/%04d-", launch);
  const std::string folder = instance_.dump_folder + number + kernel;
  mkdir(instance_.dump_folder.c_str(), 0777);
  mkdir(folder.c_str(), 0777);
  std::string index;
  for (const auto& [name, value] : arguments) {
    index += std::string(name) + ": " + value.dtype + " ";
    if (value.rank >= 0) {
      index += listed(value.shape, value.rank) + " strides " + listed(value.strides, value.rank);
      write_file(folder + "/" + name + (after ? ".after.npy" : ".before.npy"),
                 as_npy(*this, value));
    } else if (value.dtype[0] == 'f') {
      char real[32];
      index.append(real, snprintf(real, sizeof real, "%.17g", value.real));
    } else {
      index += std::to_string(value.integer);
    }
    index += '\n';
  }
  write_file(folder + "/arguments.txt", index);
}

}  // namespace tw
