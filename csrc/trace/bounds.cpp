#include "trace/bounds.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "trace/node.h"

namespace xlaplugin {
namespace {

// A larger tensor of 8-bit integers probably holds images, and is not worth measuring.
constexpr size_t kMaxMeasuredBytes = 1 << 22;

// The least value above `limit` that an element may have, and the greatest below it.
int64_t above(const Bounds& x, int64_t limit) { return x.low > limit ? x.low : x.second; }
int64_t below(const Bounds& x, int64_t limit) { return x.high < limit ? x.high : x.penultimate; }

Bounds united(const Bounds& a, const Bounds& b) {
  int64_t low = std::min(a.low, b.low), high = std::max(a.high, b.high);
  return {low, std::min(above(a, low), above(b, low)), std::max(below(a, high), below(b, high)),
          high};
}

template <typename T>
[[gnu::always_inline]] inline Bounds measure_block(const T* values, size_t count) {
  T low = values[0], high = values[0];
  for (size_t i = 0; i < count; ++i) {
    low = values[i] < low ? values[i] : low;
    high = values[i] > high ? values[i] : high;
  }
  if (low == high) return Bounds::between(low, high);
  T second = high, penultimate = low;
  for (size_t i = 0; i < count; ++i) {
    T up = values[i] == low ? high : values[i], down = values[i] == high ? low : values[i];
    second = up < second ? up : second;
    penultimate = down > penultimate ? down : penultimate;
  }
  return {low, second, penultimate, high};
}

// Works in blocks, so that the second pass finds its values in the cache.
template <typename T>
#ifdef __x86_64__
[[gnu::target_clones("avx2", "default")]]
#endif
Bounds measure(const void* data, size_t nbytes) {
  constexpr size_t kBlock = 1024;
  const auto* values = static_cast<const T*>(data);
  size_t count = nbytes / sizeof(T), done = (count - 1) % kBlock + 1;
  Bounds all = measure_block(values, done);
  for (; done < count; done += kBlock) all = united(all, measure_block(values + done, kBlock));
  return all;
}

Bounds of_scalar(int64_t bits, bool is_float) {
  if (!is_float) return Bounds::between(bits, bits);
  double number = std::bit_cast<double>(bits);
  return std::abs(number) < 0x1p62 ? Bounds::between(number, number) : Bounds{};
}

// Bounds a function that is monotonic in each argument. `function` returns true on overflow.
template <typename Function>
Bounds at_corners(const Bounds& a, const Bounds& b, Function function) {
  int64_t low = INT64_MAX, high = INT64_MIN;
  for (int64_t x : {a.low, a.high}) {
    for (int64_t y : {b.low, b.high}) {
      int64_t z;
      if (function(x, y, &z)) return {};
      low = std::min(low, z), high = std::max(high, z);
    }
  }
  return Bounds::between(low, high);
}

Bounds combined(BoundsRule::Op op, const Bounds& a, const Bounds& b) {
  using enum BoundsRule::Op;
  auto is_within = [&] { return a.low >= b.low && a.high <= b.high; };
  switch (op) {
    case kUnion:
      return united(a, b);
    case kAdd:
      return at_corners(a, b,
                        [](auto x, auto y, auto z) { return __builtin_add_overflow(x, y, z); });
    case kMultiply:
      return at_corners(a, b,
                        [](auto x, auto y, auto z) { return __builtin_mul_overflow(x, y, z); });
    case kMinimum:
      return Bounds::between(std::min(a.low, b.low), std::min(a.high, b.high));
    case kMaximum:
      return Bounds::between(std::max(a.low, b.low), std::max(a.high, b.high));
    case kQuotient:  // Rounded down or towards zero, which differ below zero.
      if (b.low <= 0 || !a.is_known()) return {};
      return united(
          at_corners(a, b, [](auto x, auto y, auto z) { return *z = x / y, false; }),
          at_corners(a, b, [](auto x, auto y, auto z) { return *z = x / y - (x % y < 0), false; }));
    case kFit:
      return is_within() ? a : Bounds{};
    case kWithout:  // The value `b` is replaced by 0.
      if (b.low != b.high || !a.is_known()) return {};
      return Bounds::between(std::min<int64_t>(a.low == b.low ? a.second : a.low, 0),
                             std::max<int64_t>(a.high == b.low ? a.penultimate : a.high, 0));
    case kIsOutside:
      return Bounds::between(!is_within() && a.is_known(), !is_within());
    case kHasZero:
      return Bounds::between(a.is_known() && (!a.low || !a.high),
                             !a.low || !a.high || (a.second <= 0 && a.penultimate >= 0));
    default:
      return {};
  }
}

}  // namespace

Bounds Bounds::between(int64_t low, int64_t high) {
  return low < high ? Bounds{low, low + 1, high - 1, high} : Bounds{low, INT64_MAX, INT64_MIN, low};
}

c10::SmallVector<Bounds, 16> BoundsRule::run(c10::ArrayRef<Bounds> given,
                                             c10::ArrayRef<int64_t> scalars) const {
  c10::SmallVector<Bounds, 16> registers;
  for (auto [op, a, b] : instructions) {
    registers.push_back(op == Op::kOperand    ? given[a]
                        : op == Op::kScalar   ? of_scalar(scalars[a], b)
                        : op == Op::kConstant ? Bounds::between(a, b)
                                              : combined(op, registers[a], registers[b]));
  }
  return registers;
}

Bounds measured(c10::ScalarType dtype, const void* data, size_t nbytes) {
  if (!nbytes) return Bounds::between(0, 0);
  switch (dtype) {
    case c10::kLong:
      return measure<int64_t>(data, nbytes);
    case c10::kInt:
      return measure<int32_t>(data, nbytes);
    case c10::kShort:
      return measure<int16_t>(data, nbytes);
    case c10::kUInt16:
      return measure<uint16_t>(data, nbytes);
    case c10::kChar:
      return nbytes > kMaxMeasuredBytes ? Bounds{} : measure<int8_t>(data, nbytes);
    case c10::kByte:
      return nbytes > kMaxMeasuredBytes ? Bounds{} : measure<uint8_t>(data, nbytes);
    default:
      return {};
  }
}

Bounds bounds_of(const Value& value) {
  if (value.node->bounds) return value.node->bounds[value.index];
  const Data* data = value.data();
  if (!data || !data->host || !c10::isIntegralType(data->dtype, /*includeBool=*/false)) return {};
  Bounds found = measured(data->dtype, data->host.data(), data->host.nbytes());
  set_bounds(value, found);
  return found;
}

void set_bounds(const Value& value, const Bounds& bounds) {
  Node& node = *value.node;
  if (!node.bounds) {
    node.bounds = std::make_unique<Bounds[]>(node.signature ? node.signature->results : 1);
  }
  node.bounds[value.index] = bounds;
}

void derive_bounds(Node& node) {
  const Signature& signature = *node.signature;
  if (signature.keeps_bounds) {
    // A `kBlank` has no operand and holds zeros. The first operand of a `kRestore` is its flag.
    auto sources = c10::ArrayRef<Value>(node.operands).slice(signature.access[0] == kRestore);
    Bounds all = sources.empty() ? Bounds::between(0, 0) : bounds_of(sources[0]);
    if (sources.size() > 1) all = united(all, bounds_of(sources[1]));
    node.bounds.reset(new Bounds[]{all});
  }
  const BoundsRule* rule = signature.bounds_rule.get();
  if (!rule || rule->results.empty()) return;
  c10::SmallVector<Bounds, 4> operands(node.operands.size());
  for (int32_t i : rule->operands) operands[i] = bounds_of(node.operands[i]);
  auto registers = rule->run(operands, node.scalars);
  node.bounds = std::make_unique<Bounds[]>(signature.results);
  for (size_t i = 0; i < rule->results.size(); ++i) {
    if (rule->results[i] >= 0) node.bounds[i] = registers[rule->results[i]];
  }
}

}  // namespace xlaplugin
