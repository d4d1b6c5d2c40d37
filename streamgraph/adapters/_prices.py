"""What a model's tokens cost: as the user says, or else as genai-prices knows."""

from streamgraph.vocabulary.plans import Amount, Model


class Price(Model):
    """US dollars for a million tokens."""

    input: Amount
    output: Amount
    cached: Amount | None = None
    """Input that was read from the provider's cache; by default the same as `input`."""

    def of(self, input_tokens: int, output_tokens: int, cached_tokens: int) -> float:
        """`input_tokens` includes the cached ones."""
        cached = min(cached_tokens, input_tokens)
        cached_rate = self.input if self.cached is None else self.cached
        return ((input_tokens - cached) * self.input + cached * cached_rate + output_tokens * self.output) / 1e6
