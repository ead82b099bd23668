"""vLLM's path to the forms of a prompt."""

from octavo.core.prompts import ExplicitEncoderDecoderPrompt as ExplicitEncoderDecoderPrompt
from octavo.core.prompts import PromptType as PromptType
from octavo.core.prompts import TextPrompt as TextPrompt
from octavo.core.prompts import TokensPrompt as TokensPrompt
