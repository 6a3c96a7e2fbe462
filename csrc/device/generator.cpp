// A generator is one 64-bit position on the host. Each random operator takes its seed from there,
// as a run-time input, so random numbers need no device state and never cause a recompile.
#include <ATen/EmptyTensor.h>

#include <cstring>

#include "device/device.h"
#include "device/split_mix.h"

namespace xlaplugin {
namespace {

uint64_t mix(uint64_t bits) {
  scramble(bits);
  return bits ^ (bits >> 31);
}

struct Generator final : c10::GeneratorImpl {
  Generator() : GeneratorImpl(xla_device(), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  static c10::DeviceType device_type() { return kXla; }

  void set_current_seed(uint64_t seed) override {
    TORCH_CHECK(!is_capturing_graph,
                "A generator cannot be seeded while a graph is captured. Seed ",
                "it before each replay that should repeat its numbers.");
    state = {seed, 0};
  }

  uint64_t current_seed() const override { return state.seed; }
  void set_offset(uint64_t offset) override { state.offset = offset; }
  uint64_t get_offset() const override { return state.offset; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state.seed;
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(state), "The state of an xla generator has ", sizeof(state),
                " bytes, but got ", bytes.numel());
    std::memcpy(&state, bytes.data(), sizeof(state));
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof(state)}, c10::ScalarType::Byte);
    std::memcpy(bytes.mutable_data_ptr(), &state, sizeof(state));
    return bytes.getIntrusivePtr();
  }

  GeneratorImpl* clone_impl() const override {
    auto* copy = new Generator;
    copy->state = state;
    return copy;
  }

  // Only the sum matters, so seeding with it resumes the stream: `xm.get_rng_state` relies on that.
  struct {
    uint64_t seed;
    uint64_t offset;
  } state{c10::default_rng_seed_val, 0};
};

}  // namespace

at::Generator make_generator() { return at::make_generator<Generator>(); }

const at::Generator& default_generator() {
  static auto& generator = *new at::Generator(make_generator());
  return generator;
}

uint64_t draw_seed(const std::optional<at::Generator>& generator) {
  auto* source = at::get_generator_or_default<Generator>(generator, default_generator());
  std::lock_guard lock(source->mutex_);
  source->state.offset += kSplitMixStep;
  return mix(source->state.seed + source->state.offset);
}

}  // namespace xlaplugin
