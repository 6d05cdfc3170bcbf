"""What a `CrossEncoder` of sentence-transformers adds to a classifier."""

from pydantic import BaseModel, NonNegativeInt

from adapter_commons.errors import AdapterError, quote
from adapter_commons.identity.classes import ProblemType
from adapter_commons.sources.sentence_folder import ELSEWHERE, SentenceFolder
from lora_bridge.embedder.stages import activation_name


class _LogitScore(BaseModel):
    true_token_id: NonNegativeInt
    false_token_id: NonNegativeInt | None = None


def scoring_tokens(saved: SentenceFolder) -> list[int] | None:
    """The token whose logit is the score, and any whose logit is subtracted. None for a head."""
    kinds = [kind for kind, _ in saved.modules]
    if (saved.task, kinds) == ("sequence-classification", []):
        return None
    if (saved.task, kinds) != ("text-generation", ["LogitScore"]):
        raise AdapterError(
            f"it is a CrossEncoder with the task {quote(saved.task)} and the modules "
            f"{quote(kinds)}, but only a classifier's head or a LogitScore is served; {ELSEWHERE}"
        )
    score = saved.config(saved.modules[0][1], _LogitScore)
    return [at for at in (score.true_token_id, score.false_token_id) if at is not None]


def saved_problem_type(saved: SentenceFolder, labels: int) -> ProblemType | None:
    """The one that gives what its `activation_fn` does."""
    usual = "torch.nn.Sigmoid" if labels == 1 else "torch.nn.Identity"
    name = activation_name(saved.settings.activation_fn or usual, ("Sigmoid", "Identity"))
    if name == "Identity":
        return ProblemType.REGRESSION
    return None if labels == 1 else ProblemType.MULTI_LABEL
