"""An executor with no model: it keeps a pretend KV cache, and checks every read and write of it.

A cache entry is a hash of the salt and all tokens up to its own. So a page that was freed early,
shared wrongly or overwritten shows at once, and tokens and scores have a right answer.
"""

from octavo.core.messages import Score
from octavo.core.step import StepResult

VOCABULARY = 5


def states(tokens, salt):
    """The state after each token."""
    state = salt
    return [state := hash((state, token)) for token in tokens]


def draw(state, seed):
    return hash((state, seed)) % VOCABULARY


def score(state, alternatives):
    return Score(float(state % 1000), 1, list(range(alternatives)), [0.0] * alternatives)


def pooled(states):
    return str(states[-1]).encode()


def expected_tokens(request, index):
    tokens = list(request.prompt)
    for _ in range(request.max_tokens):
        tokens.append(draw(states(tokens, request.sampling.top_k)[-1], request.seeds[index]))
        if tokens[-1] in request.sampling.stop_tokens:
            break
    return tokens[len(request.prompt) :]


class SimulatedExecutor:
    """A runner does not see salts, so requests repeat theirs in `top_k`."""

    def __init__(self, limits, steps_in_flight=1):
        self.limits = limits
        self.steps_in_flight = steps_in_flight
        self.computed = 0
        self._cache, self._tables, self._admissions, self._tokens = {}, {}, {}, {}

    def forward(self, plan):
        assert 0 < sum(plan.counts) <= self.limits.max_step_tokens
        assert len(set(plan.slots)) == len(plan.slots) <= self.limits.max_sequences
        self.computed += sum(plan.counts)
        for admission in plan.admissions:
            self._admissions[admission.slot] = admission
            self._tokens[admission.slot] = list(admission.tokens)
        for i in range(0, len(plan.new_pages), 4):
            *entry, page = plan.new_pages[i : i + 4]
            assert 0 <= page < self.limits.pages
            self._tables[tuple(entry)] = page

        self._plan, self._states = plan, {}
        runs = list(zip(plan.slots, plan.starts, plan.counts, strict=True))
        for slot, start, count in runs:
            admission = self._admissions[slot]
            own = self._states[slot] = states(self._tokens[slot], admission.sampling.top_k)
            for group in range(len(self.limits.groups)):
                for position in range(max(start, admission.shared), start + count):
                    self._cache[self._address(group, slot, position)] = group, own[position]
        for slot, start, count in runs:
            for group, kind in enumerate(self.limits.groups):
                for position in range(kind.first_needed(start), start + count):
                    found = self._cache[self._address(group, slot, position)]
                    assert found == (group, self._states[slot][position])

    def sample(self, masks):
        plan, result = self._plan, StepResult()
        for i, slot in enumerate(plan.slots):
            admission, own = self._admissions[slot], self._states[slot]
            start, end = plan.starts[i], plan.starts[i] + plan.counts[i]
            if admission.score_from is not None:
                first = max(start + 1, admission.score_from)
                scored = own[first : min(end + 1, admission.prompt_length)]
                alternatives = admission.sampling.prompt_logprobs
                result.prompt_scores[i] = [score(state, alternatives) for state in scored]
            if self.limits.embedding_size and end == len(own):
                result.embeddings[i] = pooled(own)
                if self.limits.indivisible:
                    assert start == admission.shared == 0
            if i in plan.sampled:
                assert end == len(own)
                result.tokens[i] = draw(own[-1], admission.seed)
                self._tokens[slot].append(result.tokens[i])
        return lambda: result

    def close(self):
        pass

    def _address(self, group, slot, position):
        column, offset = divmod(position, self.limits.page_size)
        return self._tables[group, slot, column], offset
