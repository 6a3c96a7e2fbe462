// A call's arguments by their names, for a boxed kernel that serves many overloads or has many
// arguments.
#pragma once

#include "aten/description.h"

namespace xlaplugin {

class Named {
 public:
  Named(const c10::OperatorHandle& op, const Stack& stack) : schema_(op.schema()), stack_(stack) {}

  // None if the overload has no such argument.
  c10::IValue operator[](std::string_view name) const {
    auto index = schema_.argumentIndexWithName(name);
    return index ? stack_[*index] : c10::IValue();
  }

  template <typename T>
  T get(std::string_view name, T otherwise) const {
    c10::IValue value = (*this)[name];
    return value.isNone() ? otherwise : value.to<T>();
  }

 private:
  const c10::FunctionSchema& schema_;
  const Stack& stack_;
};

}  // namespace xlaplugin
