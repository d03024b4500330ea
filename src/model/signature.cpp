#include "model/signature.h"

#include "model/hash.h"
#include "model/words.h"

namespace lockstep {
namespace {

template <typename Field>
bool known_to_differ(Field a, Field b, Field unknown) {
  return a != b && a != unknown && b != unknown;
}

// Where nothing is reduced, a uint8 buffer is the usual way to carry any other type.
bool compared_as_bytes(const Signature& a, const Signature& b) {
  return !is_reduction(a.op) && (a.dtype == Dtype::uint8 || b.dtype == Dtype::uint8) && a.element_size != 0 &&
         b.element_size != 0;
}

bool sends_memory_as_it_lies(Op op) {
  return op == Op::broadcast || op == Op::all_reduce || op == Op::reduce;
}

}  // namespace

Difference compare_transfer(const Signature& sender, std::int64_t sent, const Signature& receiver,
                            std::int64_t expected, bool may_be_larger) {
  if (sent == 0 && expected == 0) return Difference::none;
  const bool counts_known = sent != kUnknownCount && expected != kUnknownCount;
  const bool dtypes_differ = known_to_differ(sender.dtype, receiver.dtype, Dtype::unknown);
  if (dtypes_differ) {
    if (!compared_as_bytes(sender, receiver)) return Difference::dtype;
    sent *= sender.element_size;
    expected *= receiver.element_size;
  }
  if (!counts_known || sent == expected || (may_be_larger && sent < expected)) return Difference::none;
  return dtypes_differ ? Difference::dtype : Difference::count;
}

Difference compare_collectives(const Signature& a, const Signature& b) {
  // NCCL's split is the same call, whichever function of torch makes it.
  if (makes_group(a.op) && makes_group(b.op)) return Difference::none;
  if (known_to_differ(a.op, b.op, Op::unknown)) return Difference::op;
  if (a.intent != b.intent) return Difference::intent;
  if (is_barrier(a.op) || a.op == Op::all_to_all) return Difference::none;
  if (known_to_differ(a.root, b.root, kNoRoot)) return Difference::root;
  if (known_to_differ(a.reduce_op, b.reduce_op, ReduceOp::none)) return Difference::reduce_op;
  if (a.sparse != b.sparse) return Difference::dtype;
  if (const Difference found = compare_transfer(a, a.count, b, b.count, false); found != Difference::none) {
    return found;
  }
  if (a.shares_digest != b.shares_digest) return Difference::count;
  if (sends_memory_as_it_lies(a.op) && a.shape_digest == b.shape_digest && a.memory_order != b.memory_order) {
    return Difference::memory_order;
  }
  return Difference::none;
}

Difference compare_calls(const Signature& a, const Signature& b, bool queued) {
  if (a.op == Op::send && b.op == Op::recv) return compare_transfer(a, a.count, b, b.count, !queued);
  if (a.op == Op::recv && b.op == Op::send) return compare_transfer(b, b.count, a, a.count, !queued);
  return compare_collectives(a, b);
}

Transfer transfer_of(std::span<const std::int64_t> sends, std::span<const std::int64_t> receives,
                     std::size_t member) {
  const auto pick = [&](std::span<const std::int64_t> parts) {
    if (parts.size() == 1) return parts[0];
    return member < parts.size() ? parts[member] : kUnknownCount;
  };
  return {pick(sends), pick(receives)};
}

Difference compare_exchange(const Signature& a, Transfer with_b, const Signature& b, Transfer with_a) {
  Difference found = compare_transfer(a, with_b.sends, b, with_a.receives, false);
  if (found == Difference::none) found = compare_transfer(b, with_a.sends, a, with_b.receives, false);
  return found == Difference::count ? Difference::splits : found;
}

std::uint64_t extend_running_hash(std::uint64_t hash, const Signature& call) {
  auto kind = static_cast<std::uint64_t>(call.op);
  hash ^= call.intent;
  if (is_barrier(call.op) || call.op == Op::all_to_all) return mix(hash, kind);
  kind |= static_cast<std::uint64_t>(call.reduce_op) << 8U;
  if (is_reduction(call.op) && call.count != 0) kind |= static_cast<std::uint64_t>(call.dtype) << 16U;
  kind |= static_cast<std::uint64_t>(static_cast<std::uint32_t>(call.root)) << 32U;
  return mix(mix(hash, kind),
             static_cast<std::uint64_t>(call.count * call.element_size) ^ call.shares_digest);
}

std::string_view name_of(Op op) {
  constexpr std::array<std::string_view, 17> kNames = {
      "a collective", "all_reduce",     "broadcast",   "reduce",       "all_gather",        "gather",
      "scatter",      "reduce_scatter", "all_to_all",  "barrier",      "monitored_barrier", "send",
      "recv",         "new_group",      "split_group", "shrink_group", "reconfigure"};
  const auto index = static_cast<std::size_t>(op);
  return kNames[index < kNames.size() ? index : 0];
}

std::string_view name_of(ReduceOp op) {
  constexpr std::array<std::string_view, 8> kNames = {"SUM", "AVG",  "PRODUCT", "MIN",
                                                      "MAX", "BAND", "BOR",     "BXOR"};
  const auto index = static_cast<std::size_t>(op);
  return index < kNames.size() ? kNames[index] : "";
}

std::string name_of(Dtype dtype) {
  constexpr std::array<std::string_view, 12> kNames = {"uint8",     "int8",      "int16",      "int32",
                                                       "int64",     "float16",   "float32",    "float64",
                                                       "complex32", "complex64", "complex128", "bool"};
  const auto index = static_cast<std::size_t>(dtype);
  if (index < kNames.size()) return std::string(kNames[index]);
  if (dtype == Dtype::bfloat16) return "bfloat16";
  if (dtype == Dtype::float8_e5m2) return "float8_e5m2";
  if (dtype == Dtype::float8_e4m3fn) return "float8_e4m3fn";
  return "dtype " + std::to_string(index);
}

std::string describe(const Signature& call) {
  std::string text(name_of(call.op));
  if (call.reduce_op != ReduceOp::none && call.reduce_op != ReduceOp::sum) {
    text.append("(").append(name_of(call.reduce_op)).append(")");
  }
  if (call.count != kUnknownCount && !is_barrier(call.op)) {
    text.append(" of ").append(with_commas(call.count));
    if (call.dtype == Dtype::unknown) {
      text.append(call.count == 1 ? " element" : " elements");
    } else {
      text.append(call.sparse ? " x sparse " : " x ").append(name_of(call.dtype));
    }
    if (call.shares_digest != 0) text.append(" in uneven parts");
  }
  if (call.root != kNoRoot) {
    const bool comes_from_root = call.op == Op::broadcast || call.op == Op::scatter || call.op == Op::recv;
    text.append(comes_from_root ? " from rank " : " to rank ").append(std::to_string(call.root));
  }
  return text;
}

}  // namespace lockstep
