"""An executor with no model: it keeps a pretend KV cache, and checks every read and write of it.

A cache entry is a hash of the salt and all tokens up to its own. So a page that was freed early,
shared wrongly or overwritten shows at once, and tokens and logprobs have a right answer.

A recurrent state is that same hash, carried from token to token. So one that is read from the wrong
slot, or at the wrong position, shows too. With a lookahead, each entry also has the token after it,
as a draft head's does.
"""

from octavo.core.messages import TokenLogprobs
from octavo.core.step import RotaryRegimes, StepResult

VOCABULARY = 5


def states(tokens, salt, rotary=RotaryRegimes(), least=0):  # noqa: B008
    """The state after each token, which is turned as in a sequence of at `least` some length."""
    if max(least, len(tokens)) > rotary.original_length:
        lengths = (max(least, position + 1) for position in range(len(tokens)))
        tokens = [
            token if length <= rotary.original_length else (token, length * rotary.dynamic)
            for token, length in zip(tokens, lengths, strict=True)
        ]
    state = salt
    return [state := hash((state, token)) for token in tokens]


def last_state(request, output, rotary):
    tokens = request.prompt + output
    least = len(request.prompt if rotary.dynamic else tokens)
    return states(tokens, request.sampling.top_k, rotary, least)[-1]


def next_token(state, seed):
    return hash((state, seed)) % VOCABULARY


def logprobs_after(state, num_top_logprobs):
    return TokenLogprobs(
        float(state % 1000), 1, list(range(num_top_logprobs)), [0.0] * num_top_logprobs
    )


def ranking(state):
    """Every token's logprob after a state."""
    logprobs = {token: -(hash((state, token)) % 9973) / 4000 for token in range(VOCABULARY)}
    best = sorted(logprobs, key=logprobs.get, reverse=True)
    return TokenLogprobs(0.0, 1, best, [logprobs[token] for token in best])


def expected_beams(request, rotary):
    """Beam search with no cache and no rounds."""
    width, stops, penalty = (
        request.beams.width,
        request.sampling.stop_tokens,
        request.beams.length_penalty,
    )
    going, finished = [(0.0, [])], []
    for length in range(1, request.max_tokens + 1):
        longer = []
        for total, tokens in going:
            top = ranking(last_state(request, tokens, rotary))
            pairs = zip(top.top_tokens, top.top_logprobs, strict=True)
            longer += [(total + logprob, [*tokens, token]) for token, logprob in pairs]
        longer.sort(key=lambda beam: -beam[0])
        ends = [beam for beam in longer if beam[1][-1] in stops or length == request.max_tokens]
        finished += [(t / length**penalty, s) for t, s in longer[:width] if (t, s) in ends]
        finished = sorted(finished, key=lambda beam: -beam[0])[:width]
        going = [beam for beam in longer if beam not in ends][:width]
        if going and len(finished) == width and going[0][0] / length**penalty <= finished[-1][0]:
            break
    return [tokens for _, tokens in finished]


def pooled(states):
    return str(states[-1]).encode()


def expected_tokens(request, index, rotary=RotaryRegimes()):  # noqa: B008
    if request.beams:
        return expected_beams(request, rotary)[index]
    tokens = []
    for _ in range(request.max_tokens):
        tokens.append(next_token(last_state(request, tokens, rotary), request.seeds[index]))
        if tokens[-1] in request.sampling.stop_tokens:
            break
    return tokens


class SimulatedExecutor:
    """The executor. A request puts its salt, or a number for its other inputs, in `top_k`."""

    def __init__(self, limits, steps_in_flight=1):
        self.limits = limits
        self.steps_in_flight = steps_in_flight
        self.steps = self.computed = 0
        self._adapters, self._slots, self._following = {}, {}, {}
        self._cache, self._tables, self._admissions, self._tokens = {}, {}, {}, {}

    def forward(self, plan):
        assert 0 < sum(plan.counts) <= self.limits.max_step_tokens
        assert len(set(plan.seq_indices)) == len(plan.seq_indices) <= self.limits.max_sequences
        self.steps += 1
        self.computed += sum(plan.counts)
        for admission in plan.admissions:
            self._admissions[admission.seq_index] = admission
            self._tokens[admission.seq_index] = list(admission.tokens)
        for i in range(0, len(plan.new_pages), 4):
            *entry, page = plan.new_pages[i : i + 4]
            assert 0 <= page < self.limits.pages
            self._tables[tuple(entry)] = page
        for i in range(0, len(plan.new_tokens), 3):
            seq_index, position, token = plan.new_tokens[i : i + 3]
            self._tokens[seq_index][position:] = [token]
        sources, targets = plan.copies[::2], plan.copies[1::2]
        assert not set(sources) & set(targets)
        for source, target in zip(sources, targets, strict=True):
            for offset in range(self.limits.page_size):
                self._cache[target, offset] = self._cache.get((source, offset))
        for admission in plan.admissions:
            if admission.adapter:
                assert admission.lora_index < self.limits.lora_slots
                self._adapters[admission.lora_index] = admission.adapter
            for address, content in self._cross(admission) if admission.source else ():
                self._cache[address] = content

        self._plan, self._states = plan, {}
        runs = list(zip(plan.seq_indices, plan.starts, plan.counts, strict=True))
        for seq_index, start, count in runs:
            admission = self._admissions[seq_index]
            for span in (span for media in admission.media for span in media.spans):
                assert start + count not in span[1:], "a chunk ends where its tokens see beyond it"
            turning = self.limits.rotary, admission.rotary_length
            own = self._states[seq_index] = states(
                self._tokens[seq_index], admission.sampling.top_k, *turning
            )
            for group in range(len(self.limits.token_groups)):
                for position in range(max(start, admission.shared), start + count):
                    self._cache[self._address(group, seq_index, position)] = group, own[position]
        for seq_index, start, count in runs:
            admission = self._admissions[seq_index]
            assert self._adapters.get(admission.lora_index) == admission.adapter
            assert all(self._cache[address] == own for address, own in self._cross(admission))
            for group, kind in enumerate(self.limits.token_groups):
                first = kind.first_needed(start)
                if not kind.shared:  # All of its page, but nothing for a token that is not written.
                    first = max(start - start % self.limits.page_size, admission.shared)
                for position in range(first, start + count):
                    found = self._cache[self._address(group, seq_index, position)]
                    assert found == (group, self._states[seq_index][position])
        if self.limits.state_slots:
            self._recur(plan)

    def _recur(self, plan):
        """Check that each sequence starts from its own state, and write those that are kept."""
        targets = dict(zip(plan.state_targets[::2], plan.state_targets[1::2], strict=True))
        assert len(set(targets.values())) == len(plan.state_targets) // 2
        assert all(0 <= slot < self.limits.state_slots for slot in targets.values())
        row, written = 0, {}
        runs = zip(plan.seq_indices, plan.starts, plan.counts, plan.state_sources, strict=True)
        for seq_index, start, count, source in runs:
            own = self._states[seq_index]
            found = self._slots.get(source, "unwritten") if source >= 0 else None
            assert found == (own[start - 1] if start else None)
            if source in targets.values():
                assert targets[row + count - 1] == source and plan.state_sources.count(source) == 1
            written |= {
                targets[row + i]: own[start + i] for i in range(count) if row + i in targets
            }
            row += count
        assert len(written) == len(targets)
        self._slots |= written

    def sample(self, masks):
        plan, result = self._plan, StepResult()
        for i, seq_index in enumerate(plan.seq_indices):
            admission, own = self._admissions[seq_index], self._states[seq_index]
            start, end = plan.starts[i], plan.starts[i] + plan.counts[i]
            if admission.logprobs_from is not None:
                first = max(start + 1, admission.logprobs_from)
                scored = own[first : min(end + 1, admission.prompt_length)]
                num_top_logprobs = admission.sampling.prompt_logprobs
                result.prompt_logprobs[i] = [
                    logprobs_after(state, num_top_logprobs) for state in scored
                ]
            if self.limits.embedding_size and end == len(own):
                result.embeddings[i] = pooled(own)
                if self.limits.no_chunking:
                    assert start == admission.shared == 0
            if i in plan.sampled:
                assert end == len(own)
                known = end - plan.drafts[plan.sampled.index(i)]
                sampled = result.tokens[i] = [next_token(own[known - 1], admission.seed)]
                while sampled == self._tokens[seq_index][known : known + len(sampled)]:
                    sampled.append(next_token(own[known + len(sampled) - 1], admission.seed))
                if admission.sampling.logprobs is not None:
                    result.logprobs[i] = [ranking(own[-1])]
                if self.limits.stages == 1:  # Or else only the last stage knows of them.
                    self._tokens[seq_index][known:] = sampled
            if self.limits.lookahead and admission.sampling.logprobs is None:  # Not a beam.
                self._look_ahead(seq_index, max(start, admission.shared), start, end)
        return lambda: result

    def _look_ahead(self, seq_index, first_written, start, end):
        """Check that earlier entries were made with this sequence's next tokens, and add more."""
        following, kind = [*self._tokens[seq_index][1:], *[None] * 64], self.limits.groups[0]
        for position in range(kind.first_needed(start), max(first_written, end)):
            address = self._address(0, seq_index, position)
            if position < first_written:
                assert self._following[address] == following[position]
            else:
                self._following[address] = following[position]

    def check(self):
        pass

    def close(self):
        pass

    def _cross(self, admission):
        """Where its source lies, and what must be there."""
        for group in self.limits.cross_groups:
            for position in range(admission.source_length):
                address = self._address(group, admission.seq_index, position)
                yield address, (admission.sampling.top_k, group, position)

    def _address(self, group, seq_index, position):
        column, offset = divmod(position, self.limits.page_size)
        return self._tables[group, seq_index, column], offset
