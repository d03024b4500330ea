// The arithmetic of NCCL's reductions.
#include <algorithm>
#include <bit>
#include <cstdint>

#include "communicator.h"

namespace {

#ifdef __FLT16_MAX__
using Half = _Float16;
#else
using Half = uint16_t;  // For clang-tidy 14 alone, which lacks the type.
#endif

struct BFloat16 {
  uint16_t bits;
  explicit BFloat16(float value) {
    const auto word = std::bit_cast<uint32_t>(value);
    bits = static_cast<uint16_t>((word + 0x7fff + (word >> 16 & 1)) >> 16);
  }
  operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

template <typename T>
void fold(void* out, const char* parts, size_t count, int ranks, ncclRedOp_t op) {
  const auto* in = reinterpret_cast<const T*>(parts);
  for (size_t i = 0; i < count; ++i) {
    T total = in[i];
    for (int rank = 1; rank < ranks; ++rank) {
      const T next = in[rank * count + i];
      total = op == ncclProd  ? T(total * next)
              : op == ncclMax ? std::max(total, next)
              : op == ncclMin ? std::min(total, next)
                              : T(total + next);
    }
    static_cast<T*>(out)[i] = op == ncclAvg ? T(total / ranks) : total;
  }
}

}  // namespace

std::size_t standin::width_of(ncclDataType_t type) {
  switch (type) {
    case ncclFloat16:
    case ncclBfloat16:
      return 2;
    case ncclInt32:
    case ncclUint32:
    case ncclFloat32:
      return 4;
    case ncclInt64:
    case ncclUint64:
    case ncclFloat64:
      return 8;
    default:
      return 1;
  }
}

standin::Fold standin::fold_for(ncclDataType_t type) {
  switch (type) {
    case ncclInt8:
      return fold<int8_t>;
    case ncclInt32:
      return fold<int32_t>;
    case ncclUint32:
      return fold<uint32_t>;
    case ncclInt64:
      return fold<int64_t>;
    case ncclUint64:
      return fold<uint64_t>;
    case ncclFloat16:
      return fold<Half>;
    case ncclBfloat16:
      return fold<BFloat16>;
    case ncclFloat32:
      return fold<float>;
    case ncclFloat64:
      return fold<double>;
    default:
      return fold<uint8_t>;
  }
}
