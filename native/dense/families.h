// This header defines the elementwise ops. They are grouped into families that have the same
// operand types, so that a backend needs only one templated loop for all of them.
//
// A family names its input types A, B and C and its result type Out. Its `with(op, use)` calls
// `use` with the function for `op`. That function takes three values of the `Lifted` types, and
// reads only the first `kInputs` of them.
#pragma once

#include "dense/functions.h"

namespace hotrows::dense {

// A `MapOp` is an elementwise op. server/hotrows_server/dense/_backends/kernel_args.py has the same
// numbers.
enum class MapOp : uint8_t {
  kCopy,  // This also converts between dtypes.
  kNegative,
  kAbs,
  kRelu,
  kSqrt,
  kExp,
  kLog,
  kTanh,
  kSigmoid,
  kErf,
  kGelu,
  kGeluTanh,
  kSin,
  kCos,  // The ops from kNegative to here take only floats.
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kPower,
  kMaximum,
  kMinimum,
  kEqual,
  kNotEqual,
  kLess,
  kLessEqual,
  kWhere,
};

// `Family` is the base of every family, and declares its operand types.
template <int Inputs, class First, class Others, class Result>
struct Family {
  static constexpr int kInputs = Inputs;
  using A = First;
  using B = Others;
  using C = Others;
  using Out = Result;
};

// `Convert` is the family that copies values and converts their dtype.
template <class From, class To>
struct Convert : Family<1, From, From, To> {
  HOTROWS_NO_EXEC_CHECK
  template <class Use>
  HOTROWS_HOST_DEVICE static void with(MapOp, Use use) {
    use([](auto x, auto, auto) { return x; });
  }
};

// `Unary` is the family of functions of one float.
template <class T>
struct Unary : Family<1, T, T, T> {
  HOTROWS_NO_EXEC_CHECK
  template <class Use>
  HOTROWS_HOST_DEVICE static void with(MapOp op, Use use) {
    switch (op) {
      case MapOp::kNegative:
        return use([](float x, float, float) { return -x; });
      case MapOp::kAbs:
        return use([](float x, float, float) { return fabsf(x); });
      case MapOp::kRelu:
        return use([](float x, float, float) { return math::relu(x); });
      case MapOp::kSqrt:
        return use([](float x, float, float) { return sqrtf(x); });
      case MapOp::kExp:
        return use([](float x, float, float) { return math::exp(x); });
      case MapOp::kLog:
        return use([](float x, float, float) { return math::log(x); });
      case MapOp::kTanh:
        return use([](float x, float, float) { return math::tanh(x); });
      case MapOp::kSigmoid:
        return use([](float x, float, float) { return math::sigmoid(x); });
      case MapOp::kErf:
        return use([](float x, float, float) { return erff(x); });
      case MapOp::kGelu:
        return use([](float x, float, float) { return math::gelu(x); });
      default:
        return use([](float x, float, float) { return math::gelu_tanh(x); });
    }
  }
};

// `Periodic` is the family of sin and cos. It is separate from `Unary` because exact range
// reduction takes a lot of GPU code, which would burden every op in the same kernel.
template <class T>
struct Periodic : Family<1, T, T, T> {
  HOTROWS_NO_EXEC_CHECK
  template <class Use>
  HOTROWS_HOST_DEVICE static void with(MapOp op, Use use) {
    if (op == MapOp::kSin) return use([](float x, float, float) { return sinf(x); });
    use([](float x, float, float) { return cosf(x); });
  }
};

// `Arithmetic` is the family of binary ops whose result has the inputs' type.
template <class T>
struct Arithmetic : Family<2, T, T, T> {
  HOTROWS_NO_EXEC_CHECK
  template <class Use>
  HOTROWS_HOST_DEVICE static void with(MapOp op, Use use) {
    using L = Lifted<T>;
    using math::wrapping;
    if (op == MapOp::kMaximum) return use([](L a, L b, L) { return math::maximum(a, b); });
    if (op == MapOp::kMinimum) return use([](L a, L b, L) { return math::minimum(a, b); });
    if constexpr (!std::is_same_v<T, Bool>) {
      switch (op) {
        case MapOp::kAdd:
          return use([](L a, L b, L) { return wrapping(a) + wrapping(b); });
        case MapOp::kSubtract:
          return use([](L a, L b, L) { return wrapping(a) - wrapping(b); });
        case MapOp::kMultiply:
          return use([](L a, L b, L) { return wrapping(a) * wrapping(b); });
        case MapOp::kDivide:
          return use([](L a, L b, L) { return math::divide(a, b); });
        default:
          return use([](L a, L b, L) { return math::power(a, b); });
      }
    }
  }
};

// `Compare` is the family of comparisons.
template <class T>
struct Compare : Family<2, T, T, Bool> {
  HOTROWS_NO_EXEC_CHECK
  template <class Use>
  HOTROWS_HOST_DEVICE static void with(MapOp op, Use use) {
    using L = Lifted<T>;
    switch (op) {
      case MapOp::kEqual:
        return use([](L a, L b, L) { return a == b; });
      case MapOp::kNotEqual:
        return use([](L a, L b, L) { return a != b; });
      case MapOp::kLess:
        return use([](L a, L b, L) { return a < b; });
      default:
        return use([](L a, L b, L) { return a <= b; });
    }
  }
};

// `Select` is the family of `where`, which picks one of two values by a mask.
template <class Bits>
struct Select : Family<3, Bool, Bits, Bits> {
  HOTROWS_NO_EXEC_CHECK
  template <class Use>
  HOTROWS_HOST_DEVICE static void with(MapOp, Use use) {
    use([](Bool mask, Bits yes, Bits no) { return mask ? yes : no; });
  }
};

// Calls f with the family of an op whose first input and result have these dtypes.
template <class F>
void with_family(MapOp op, DType in, DType out, F&& f) {
  if (op == MapOp::kWhere) {
    with_width(size_of(out), [&]<class Bits>(Bits) { f(Select<Bits>{}); });
  } else if (op >= MapOp::kEqual) {
    with_any_type(in, [&]<class T>(T) { f(Compare<T>{}); });
  } else if (op >= MapOp::kAdd) {
    with_any_type(in, [&]<class T>(T) { f(Arithmetic<T>{}); });
  } else if (op >= MapOp::kSin) {
    with_type(in, [&]<class T>(T) { f(Periodic<T>{}); });
  } else if (op != MapOp::kCopy) {
    with_type(in, [&]<class T>(T) { f(Unary<T>{}); });
  } else if (in == out) {
    with_width(size_of(in), [&]<class Bits>(Bits) { f(Convert<Bits, Bits>{}); });
  } else {
    with_any_type(in, [&]<class From>(From) {
      with_any_type(out, [&]<class To>(To) {
        if constexpr (!std::is_same_v<From, To>) f(Convert<From, To>{});
      });
    });
  }
}

// Applies a family's function to stored values.
HOTROWS_NO_EXEC_CHECK
template <class F, class Function>
HOTROWS_HOST_DEVICE typename F::Out apply(Function function, typename F::A a, typename F::B b,
                                          typename F::C c) {
  return lower<typename F::Out>(function(lift(a), lift(b), lift(c)));
}

}  // namespace hotrows::dense
