// How Python holds the core's layers, fleets and experts, and calls their methods.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>
#include <variant>

#include "core/call_lock.h"
#include "records.h"

namespace moe_ep::python {

/// Calls into an object, one at a time and without the GIL: the rank that a call waits for may be
/// another Python thread. Copies share the lock.
class Turns {
 public:
  template <class Call>
  auto take(const Call& call) const {
    const nb::gil_scoped_release unlocked;
    const CallLock::Turn turn = state_->lock.take("A method");
    if (std::exchange(state_->is_in_call, true)) {
      refuse("A layer or fleet was used from within one of its own calls, such as by a signal ",
             "handler. Raise an exception there, and use it once that call has ended.");
    }
    const CallEnd end{*state_};
    return call();
  }

  /// For destructors, which the collector may also run within a call.
  template <class Held>
  void drop(Held& held) const {
    if (!state_->lock.is_at_home()) {
      std::ignore = new Held(std::move(held));  // It is the parent's to free.
      return;
    }
    const nb::gil_scoped_release unlocked;
    const CallLock::Turn turn = state_->lock.take("A destructor");
    held.reset();
  }

 private:
  struct State {
    CallLock lock;
    bool is_in_call = false;
  };

  struct CallEnd {
    State& state;
    ~CallEnd() { state.is_in_call = false; }
  };

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

/// An object of the core, and what is `kept` beside it, which outlives it.
template <class Core, class Kept = std::monostate>
struct Bound {
  /// `make` returns the object, within a turn of `maker`.
  template <class Make>
  explicit Bound(const Make& make, Kept beside = {}, const Turns& maker = {})
      : kept(std::move(beside)),
        core(maker.take([&] { return std::shared_ptr<Core>(new Core(make())); })) {}
  Bound(const Bound&) = delete;
  Bound& operator=(const Bound&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): only a forked process is refused its turn.
  ~Bound() { turns.drop(core); }

  /// Calls a method in its turn. A result that has a `to_python` passes through that.
  template <class Method, class... Args>
  auto call(Method method, const Args&... args) const {
    const auto run = [&] { return std::invoke(method, *core, args...); };
    if constexpr (requires { to_python(run()); }) {
      return to_python(turns.take(run));
    } else {
      return turns.take(run);
    }
  }

  Turns turns;
  Kept kept;
  std::shared_ptr<Core> core;
};

/// What Python passes for a parameter of the core.
template <class Param>
using Given = std::conditional_t<
    std::is_same_v<Param, Stream>, GivenStream,
    std::conditional_t<std::is_same_v<Param, std::span<const int>>, GivenSlots, Param>>;

/// A method of the core as one of `Self`, which has a `call`.
template <class Self, class Core, class Result, class... Params>
auto method(Result (Core::*member)(Params...)) {
  return [member](const Self& self, const Given<Params>&... given) {
    return self.call(member, given...);
  };
}

template <class Self, class Core, class Result>
auto method(Result (Core::*member)() const) {
  return [member](const Self& self) { return self.call(member); };
}

/// A `_core.FaultMask`. It finds the mask anew for each call, as its owner may have been destroyed.
struct BoundMask {
  Turns turns;
  std::function<FaultMask&()> find;

  template <class Method, class... Args>
  auto call(Method method, const Args&... args) const {
    return turns.take([&] { return std::invoke(method, find(), args...); });
  }
};

/// The methods of `_core.Collective`, but for `destroy`.
template <class Core, class Kept>
void bind_collective(nb::class_<Bound<Core, Kept>>& bound) {
  using Self = Bound<Core, Kept>;
  const auto faults = [](const Self& self) -> BoundMask {
    return {self.turns, [&self]() -> FaultMask& { return self.core->faults(); }};
  };
  bound.def("faults", faults, nb::keep_alive<0, 1>())
      .def("check", method<Self>(&Core::check))
      .def("resynchronize", method<Self>(&Core::resynchronize));
}

/// The methods of `_core._HoldsWeights`.
template <class Core, class Kept>
void bind_held_weights(nb::class_<Bound<Core, Kept>>& bound) {
  using Self = Bound<Core, Kept>;
  const auto load = [](const Self& self, nb::handle layout, const nb::dict& experts,
                       GivenStream stream) {
    Lender lender;
    self.call(&Core::load_weights, to_saved(layout, experts, lender), stream);
  };
  bound.def("load_weights", load)
      .def("save_weights", method<Self>(&Core::save_weights))
      .def("read_weights", method<Self>(&Core::read_weights), kOrNone, nb::arg())
      .def("update_weights", method<Self>(&Core::update_weights), nb::arg(), kOrNone, nb::arg())
      .def("expert_load", method<Self>(&Core::expert_load))
      .def("describe", method<Self>(&Core::describe));
}

}  // namespace moe_ep::python
