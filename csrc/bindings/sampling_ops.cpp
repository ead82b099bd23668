#include "core/sampling_ops.h"

#include "bindings/bind.h"

namespace octavo {

void bind_sampling_ops(pybind11::module_& module) {
  using P = Penalize;
  bind(module, "penalize", &P::logits, &P::history, &P::slots, &P::prompt_lengths, &P::lengths,
       &P::repetition, &P::presence, &P::frequency, &P::counts);
  bind(module, "sample", &Sample::tokens, &Sample::logits, &Sample::temperature, &Sample::min_p,
       &Sample::top_k, &Sample::top_p, &Sample::seeds, &Sample::positions, &Sample::history,
       &Sample::slots);
  bind(module, "logprobs", &Logprobs::logprobs, &Logprobs::ranks, &Logprobs::top_tokens,
       &Logprobs::top_logprobs, &Logprobs::logits, &Logprobs::targets);
}

}  // namespace octavo
