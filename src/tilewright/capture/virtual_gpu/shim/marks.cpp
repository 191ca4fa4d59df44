// Tells the observer which elements an op read and wrote, and carries marks along with the
// elements that it only moves. Past `prepare`, nothing here runs unless a storage has marks.
#include <ATen/EmptyTensor.h>

#include "shim.h"

namespace tw {
namespace {

tw_view view_of(const Tensor& tensor) {
  return {tensor.const_data_ptr(), int64_t(tensor.itemsize()), tensor.dim(), tensor.sizes().data(),
          tensor.strides().data()};
}

bool has_elements(const Tensor& tensor) { return tensor.numel() > 0 && tensor.storage().data(); }

void report_read(const Plan& plan, const Tensor& tensor) {
  const tw_view view = view_of(tensor);
  if (has_elements(tensor)) observer.load()->read(plan.name.c_str(), &view);
}

void report_write(const Tensor& tensor) {
  const tw_view view = view_of(tensor);
  if (has_elements(tensor)) observer.load()->wrote(&view);
}

Tensor new_marks(IntArrayRef sizes) { return at::detail::empty_cpu(sizes, kInt); }
Tensor no_marks(IntArrayRef sizes) { return new_marks({}).zero_().expand(sizes); }

// Visits the addresses of `tensor` in row-major order, in batches that fit the cache.
void for_each_batch(const Tensor& tensor,
                    function_ref<void(const int64_t*, int64_t first, int64_t count)> visit) {
  const tw_view view = view_of(tensor);
  const int64_t total = tensor.numel();
  std::vector<int64_t> addresses(std::min<int64_t>(total, 4096)), position(view.ndim);
  int64_t address = reinterpret_cast<int64_t>(view.data);
  for (int64_t first = 0; first < total; first += addresses.size()) {
    const int64_t count = std::min<int64_t>(addresses.size(), total - first);
    for (int64_t i = 0; i < count; i++) {
      addresses[i] = address;
      for (int64_t d = view.ndim - 1; d >= 0; d--) {
        address += view.strides[d] * view.itemsize;
        if (++position[d] < view.sizes[d]) break;
        address -= view.sizes[d] * view.strides[d] * view.itemsize;
        position[d] = 0;
      }
    }
    visit(addresses.data(), first, count);
  }
}

Tensor marks_of(const Tensor& tensor) {
  Tensor marks = new_marks(tensor.sizes());
  int32_t* data = marks.mutable_data_ptr<int32_t>();
  for_each_batch(tensor, [&](const int64_t* addresses, int64_t first, int64_t count) {
    observer.load()->get_marks(addresses, count, tensor.itemsize(), data + first);
  });
  return marks;
}

Tensor marks_at(const Tensor& addresses, int64_t itemsize) {
  Tensor marks = new_marks(addresses.sizes());
  observer.load()->get_marks(addresses.const_data_ptr<int64_t>(), addresses.numel(), itemsize,
                             marks.mutable_data_ptr<int32_t>());
  return marks;
}

// One call that has run, and that met a marked storage.
struct Call {
  const Plan& plan;
  ArrayRef<Operand> operands;
  ArrayRef<IValue> arguments;
  Tensor result;  // on the device

  // Whether the storage of `tensor`, or of its twin, had marks before the call.
  bool marked(const Tensor& tensor) const {
    for (const Operand& operand : operands)
      if (operand.marked && (operand.host.is_same(tensor) || operand.device.is_same(tensor)))
        return true;
    return false;
  }

  bool flag(std::string_view name, bool otherwise) const {
    const int position = plan.find(name);
    return position < 0 ? otherwise : arguments[position].toBool();
  }

  void mark_result(const Tensor& marks) const {
    if (!marks.any().item<bool>()) {
      if (marked(result)) report_write(result);
      return;
    }
    const Tensor ordered = marks.contiguous();
    const int32_t* data = ordered.const_data_ptr<int32_t>();
    for_each_batch(result, [&](const int64_t* addresses, int64_t first, int64_t count) {
      observer.load()->set_marks(addresses, count, result.itemsize(), data + first);
    });
  }

  void copy_to_result(const Tensor& source) const {
    if (!marked(source)) {
      if (marked(result)) report_write(result);
    } else if (!result.is_cuda()) {
      report_read(plan, source);
    } else {
      const Tensor expanded = source.expand(result.sizes());
      const tw_view to = view_of(result), from = view_of(expanded);
      observer.load()->copied(&to, &from);
    }
  }
};

// Runs the op again, on marks in place of data and with zero in place of a value to fill in.
void move_marks(const OperatorHandle& op, const Call& call) {
  Stack stack;
  for (size_t i = 0; i < call.arguments.size(); i++) {
    const Role role = call.plan.roles[i];
    if (call.arguments[i].isScalar() && int(i) == call.plan.find("value")) {
      stack.emplace_back(0);
      continue;
    }
    stack.push_back(map_tensors(call.arguments[i], [&](const Tensor& tensor) {
      if (role == Role::Read) return tensor;
      if (role == Role::Write) return new_marks({0});
      if (call.marked(tensor)) return marks_of(tensor);
      return role == Role::Target ? no_marks(tensor.sizes()).clone() : no_marks(tensor.sizes());
    }));
  }
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack);
  call.mark_result(stack[0].toTensor());
}

void gather_marks(const Call& call) {
  const Tensor& source = call.arguments[0].toTensor();
  if (!call.marked(source)) return call.copy_to_result(source);  // any element of it will do
  const Tensor addresses = indexed_addresses(call.plan, source, call.arguments);
  call.mark_result(marks_at(addresses, source.itemsize()));
}

// The elements that a scatter stores, if they come from a marked tensor.
Tensor marked_source(const Call& call, IntArrayRef sizes) {
  for (const Operand& operand : call.operands) {
    if (operand.argument == 0 || operand.role != Role::Source || !operand.marked) continue;
    Tensor source = operand.host;
    if (call.plan.indexing == Indexing::Gather)  // it may be larger than the index
      for (int64_t d = 0; d < source.dim(); d++) source = source.narrow(d, 0, sizes[d]);
    return source;
  }
  return {};
}

Tensor broadcast_to(Tensor marks, const Tensor& addresses) {
  if (marks.numel() == addresses.numel()) return marks;
  while (marks.dim() > addresses.dim()) marks = marks.squeeze(0);
  return marks.expand(addresses.sizes());
}

void scatter_marks(const Call& call) {
  const Plan& plan = call.plan;
  const Tensor& self = call.arguments[0].toTensor();
  if (!plan.mutated[0]) call.copy_to_result(self);
  const Tensor addresses = indexed_addresses(plan, call.result, call.arguments);
  const int64_t count = addresses.numel(), itemsize = call.result.itemsize();
  if (count == 0) return;

  const Tensor source = marked_source(call, addresses.sizes());
  Tensor marks = no_marks(addresses.sizes());
  const bool combines = call.flag("accumulate", false) || plan.find("reduce") >= 0 ||
                        plan.name.find("_add") != std::string::npos;
  if (combines) {
    if (source.defined()) report_read(plan, source);
    if (call.marked(self) && call.flag("include_self", true)) {
      const Tensor old = marks_at(addresses, itemsize);
      observer.load()->read_marks(plan.name.c_str(), old.const_data_ptr<int32_t>(), count);
    }
  } else if (source.defined()) {
    marks = broadcast_to(marks_of(source), addresses);
  }
  marks = marks.contiguous();
  observer.load()->set_marks(addresses.const_data_ptr<int64_t>(), count, itemsize,
                             marks.const_data_ptr<int32_t>());
}

tw_access access_of(const Plan& plan, const Operand& operand, ArrayRef<Operand> operands) {
  if (!plan.mutated[operand.argument]) return TW_READ;
  // The op may shrink an `out=` tensor, so only a first argument is sure to be written whole.
  if (operand.role != Role::Write || operand.argument > 0 || !covers_storage(operand.device))
    return TW_UPDATE;
  for (const Operand& other : operands)
    if (&other != &operand && other.device.storage().is_alias_of(operand.device.storage()))
      return TW_UPDATE;
  return TW_OVERWRITE;
}

}  // namespace

bool covers_storage(const Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.nbytes() == tensor.storage().nbytes();
}

bool observe_arguments(const Plan& plan, SmallVectorImpl<Operand>& operands) {
  const tw_observer* watcher = observer.load();
  if (!watcher) return false;
  bool marked = false;
  for (Operand& operand : operands) {
    const void* data = operand.device.storage().data();
    if (operand.role == Role::Ignored || !data) continue;
    operand.marked = watcher->prepare(data, access_of(plan, operand, operands));
    marked |= operand.marked;
  }
  for (const Operand& operand : operands)
    if (operand.marked && (operand.role == Role::Read || operand.role == Role::Update))
      report_read(plan, operand.device);
  return marked;
}

void observe_results(const OperatorHandle& op, const Plan& plan, ArrayRef<Operand> operands,
                     ArrayRef<IValue> arguments, ArrayRef<IValue> results) {
  if (plan.flow == Flow::Compute) {
    for (const Operand& operand : operands)
      if (operand.marked && plan.mutated[operand.argument]) report_write(operand.device);
    return;
  }
  const Call call{plan, operands, arguments, results[0].toTensor()};
  if (!has_elements(call.result)) return;
  switch (plan.flow) {
    case Flow::Copy: return call.copy_to_result(arguments[1].toTensor());
    case Flow::Move: return move_marks(op, call);
    case Flow::Gather: return gather_marks(call);
    case Flow::Scatter: return scatter_marks(call);
    default: TORCH_INTERNAL_ASSERT(false, plan.name, " touches no element, yet met a mark");
  }
}

}  // namespace tw
