// Reads the addresses and layouts of a list of tensors. It is handed what it needs of Python's and
// torch's C interfaces, so it is built without the headers of either.

#include <algorithm>
#include <bit>
#include <cstdint>
#include <initializer_list>
#include <vector>

#include "tensors.h"

namespace {

template <typename T>
using Query = int32_t (*)(const void* tensor, T* answer);

// Objects are read as words, and these are indices into them.
struct Interfaces {
  intptr_t type_at, length_at, items_at, tensor_at;  // in Python's objects
  intptr_t sizes_at, strides_at, kind_at, keys_at,
      storage_at;  // in torch's; 0 if they were not found
  intptr_t plain_types[2];
  int32_t (*strided)();
  Query<int32_t> layout, dtype, device_type, device_index;
  Query<int64_t> dim, data_ptr;
  Query<const int64_t*> sizes, strides;
};

using Object = const int64_t*;

constexpr int64_t kInlineDims = 5, kKindBits = (int64_t{1} << 40) - 1;

Object object_at(Object holder, intptr_t at) { return reinterpret_cast<Object>(holder[at]); }

// Asking torch takes seven calls a tensor. One whose dtype, device and dispatch keys have the bits
// of the one before it needs none of them.
class Reader {
 public:
  explicit Reader(const Interfaces& api) : api_(api) {}

  // Passes on each word of the layout. False if `put` is, or for any but a plain strided tensor.
  template <typename Put>
  bool read(Object item, int64_t* address, Put put) {
    if (!is_plain(item)) return false;
    const Object handle = item + api_.tensor_at, tensor = object_at(handle, 0);
    int64_t dim = api_.sizes_at ? tensor[api_.sizes_at - 1] : 0;
    const int64_t *sizes = tensor + api_.sizes_at, *strides = tensor + api_.strides_at;
    const int64_t kind = tensor[api_.kind_at] & kKindBits, keys = tensor[api_.keys_at];
    if (!api_.sizes_at || kind != kind_ || keys != keys_ || dim > kInlineDims) {
      int32_t layout, dtype, device_type, device_index;
      if (api_.layout(handle, &layout) || layout != api_.strided() || api_.dtype(handle, &dtype) ||
          api_.device_type(handle, &device_type) || api_.device_index(handle, &device_index) ||
          api_.dim(handle, &dim) || api_.sizes(handle, &sizes) || api_.strides(handle, &strides)) {
        return false;
      }
      kind_ = kind, keys_ = keys, all_keys |= api_.keys_at ? keys : -1;
      described_ = int64_t{dtype} << 32 | device_type << 16 | uint16_t(device_index);
    }
    if (!put(described_) || !put(dim)) return false;
    for (int64_t axis = 0; axis < dim; ++axis) {
      if (!put(sizes[axis]) || !put(strides[axis])) return false;
    }
    return !api_.data_ptr(handle, address);
  }

  // Calls `visit(index, item)` until it is false, having fetched ahead what it will read.
  template <typename Visit>
  bool each(Object list, Visit visit) {
    constexpr int64_t kAhead = 4;
    const int64_t count = list[api_.length_at];
    const Object items = object_at(list, api_.items_at);
    const auto tensor_at = [&](int64_t index) {
      const bool is_tensor = index >= 0 && index < count && is_plain(object_at(items, index));
      return is_tensor ? object_at(object_at(items, index), api_.tensor_at) : nullptr;
    };
    for (int64_t index = -3 * kAhead; index < count; ++index) {
      if (index + 3 * kAhead < count) {
        const Object item = object_at(items, index + 3 * kAhead);
        for (intptr_t at : {api_.type_at, api_.tensor_at}) __builtin_prefetch(item + at);
      }
      if (const Object tensor = tensor_at(index + 2 * kAhead)) {
        for (intptr_t at : {api_.storage_at, api_.sizes_at, api_.strides_at, api_.keys_at})
          __builtin_prefetch(tensor + at);
      }
      if (const Object tensor = api_.storage_at ? tensor_at(index + kAhead) : nullptr) {
        for (intptr_t at : {2, 9}) __builtin_prefetch(object_at(tensor, api_.storage_at) + at);
      }
      if (index >= 0 && !visit(index, object_at(items, index))) return false;
    }
    return true;
  }

  int64_t all_keys = 0;  // the dispatch keys that any tensor so far may have

 private:
  bool is_plain(Object item) const {
    return item[api_.type_at] == api_.plain_types[0] || item[api_.type_at] == api_.plain_types[1];
  }

  const Interfaces& api_;
  int64_t kind_ = -1, keys_ = 0, described_ = 0;
};

}  // namespace

// The fields of `Layouts` in layouts.py, or None.
TW_EXPORT Object tw_read_layouts(const Interfaces* api, Object list) try {
  Reader reader(*api);
  std::vector<int64_t> addresses(list[api->length_at]), layouts;
  layouts.reserve(6 * addresses.size());
  const auto put = [&](int64_t word) { return layouts.push_back(word), true; };
  const auto visit = [&](int64_t at, Object item) {
    return reader.read(item, &addresses[at], put);
  };
  if (!reader.each(list, visit)) return tw::Py_BuildValue("");
  const auto bytes = [](const std::vector<int64_t>& words) {
    return tw::PyBytes_FromStringAndSize(words.data(), 8 * words.size());
  };
  return tw::Py_BuildValue("NNLn", bytes(layouts), bytes(addresses), reader.all_keys,
                           std::ranges::count(addresses, 0));
} catch (const std::bad_alloc&) {
  return tw::PyErr_NoMemory();
}

// Brings `addresses` up to date, for a list as long as the one that gave them and `layouts`.
// Returns whether any changed; or -1, having changed only some, if a layout or an alignment
// differs.
TW_EXPORT int64_t tw_follow_tensors(const Interfaces* api, int64_t* addresses,
                                    const int64_t* layouts, Object list) {
  Reader reader(*api);
  bool moved = false;
  const bool are_alike = reader.each(list, [&](int64_t at, Object item) {
    int64_t address;
    if (!reader.read(item, &address, [&](int64_t word) { return word == *layouts++; }))
      return false;
    if ((address % 16 == 0) != (addresses[at] % 16 == 0)) return false;
    moved |= address != addresses[at];
    addresses[at] = address;
    return true;
  });
  return are_alike ? moved : -1;
}

// Whether two lists hold the very same objects.
TW_EXPORT int64_t tw_are_same(const Interfaces* api, Object a, Object b) {
  const int64_t count = a[api->length_at];
  const Object first = object_at(a, api->items_at);
  return count == b[api->length_at] &&
         std::equal(first, first + count, object_at(b, api->items_at));
}

// Whether a range meets one of `count` spans. If `wanted` is given, only those that it marks count.
TW_EXPORT int64_t tw_meets_span(int64_t begin, int64_t end, const int64_t* begins,
                                const int64_t* extents, const bool* wanted, int64_t count) {
  for (int64_t at = count; at--;) {
    const bool meets = extents[at] && begins[at] < end && begin - extents[at] < begins[at];
    if (meets && (!wanted || wanted[at])) return true;
  }
  return false;
}

// Whether any span meets the one with the same index in another list.
TW_EXPORT int64_t tw_pairs_meet(const int64_t* begins, const int64_t* extents,
                                const int64_t* starts, const int64_t* lengths, int64_t count) {
  for (int64_t at = 0; at < count; ++at)
    if (starts[at] < begins[at] + extents[at] && begins[at] < starts[at] + lengths[at]) return true;
  return false;
}

// Adds to the float at each address.
TW_EXPORT void tw_add_to_floats(float* const* addresses, int64_t count, float number) {
  for (int64_t at = 0; at < count; ++at) *addresses[at] += number;
}

// A digest, and bytes with three words for each span: its extent, the first span of the cluster
// that overlaps it, and its distance from that one, with whether it is aligned.
TW_EXPORT Object tw_overlaps(const int64_t* begins, const int64_t* extents, int64_t count) try {
  constexpr uint64_t kScramble = 0x9e3779b97f4a7c15;
  struct Start {
    int64_t begin, end;
    int32_t span, cluster;  // the first that begins here, and the start that its cluster has
  };
  // A tensor comes in many slots, so only distinct addresses are sorted.
  const int bits = std::bit_width(uint64_t(count - std::count(extents, extents + count, 0))) + 1;
  std::vector<int32_t> table(size_t{1} << bits, -1), start_of;
  std::vector<Start> starts;
  std::vector<std::pair<int64_t, int32_t>> order;
  for (int64_t at = 0; at < count; ++at) {
    if (!extents[at]) continue;
    size_t place = begins[at] * kScramble >> (64 - bits);
    while (table[place] >= 0 && starts[table[place]].begin != begins[at])
      place = (place + 1) & (table.size() - 1);
    if (table[place] < 0) {
      order.emplace_back(begins[at], table[place] = starts.size());
      starts.push_back({begins[at], 0, int32_t(start_of.size())});
    }
    start_of.push_back(table[place]);
    starts[table[place]].end = std::max(starts[table[place]].end, begins[at] + extents[at]);
  }
  std::ranges::sort(order, {}, &std::pair<int64_t, int32_t>::first);
  int64_t reach = INT64_MIN, cluster = 0;
  for (const auto& [begin, index] : order) {
    if (begin >= reach) cluster = index;
    starts[index].cluster = cluster;
    reach = std::max(reach, starts[index].end);
  }
  const tw::Owned bytes(tw::PyBytes_FromStringAndSize(nullptr, 24 * start_of.size()));
  if (!bytes) return nullptr;
  auto* word = reinterpret_cast<int64_t*>(tw::PyBytes_AsString(bytes.get()));
  uint64_t digest = 0;
  for (int64_t at = 0, span = 0; at < count; ++at) {
    if (!extents[at]) continue;
    const Start& first = starts[starts[start_of[span++]].cluster];
    word[0] = extents[at], word[1] = at << 32 | first.span;
    word[2] = (begins[at] - first.begin) << 1 | !(begins[at] % 16);
    digest = (std::rotl(digest, 5) + word[0] + word[1] + (word[2] << 20)) * kScramble;
    word += 3;
  }
  return tw::Py_BuildValue("KO", digest, bytes.get());
} catch (const std::bad_alloc&) {
  return tw::PyErr_NoMemory();
}

// Whether a span meets one of the others. `starts` is in order, and `reaches[n]` is the furthest
// end among the first n of them.
TW_EXPORT int64_t tw_any_overlap(const int64_t* begins, const int64_t* extents, int64_t count,
                                 const int64_t* starts, const int64_t* reaches, int64_t others) {
  int64_t earlier = 0;  // how many start before the span ends: often as many as for the last
  for (int64_t at = 0; at < count; ++at) {
    const int64_t end = begins[at] + extents[at];
    if ((earlier && starts[earlier - 1] >= end) || (earlier < others && starts[earlier] < end))
      earlier = std::lower_bound(starts, starts + others, end) - starts;
    if (extents[at] && reaches[earlier] > begins[at]) return true;
  }
  return false;
}
