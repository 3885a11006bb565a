"""The options of policy-gradient methods, and the objectives that they select."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from trl_ext.errors import InputError, did_you_mean, logger
from trl_ext.generation.forks import Forking
from trl_ext.objectives import advantages, corrections, policy
from trl_ext.objectives.samples import AGGREGATIONS
from trl_ext.options import NOT_NEGATIVE, POSITIVE, SHARE, Default, one_of, option, refuse_idle
from trl_ext.trainers.config import ReferenceConfig
from trl_ext.trainers.online.config import OnlineConfig

# Each `loss_type` is a loss and the aggregation that goes with it. The first five are TRL's names for `ppo_clip`.
LOSS_TYPES = {
    "dapo": ("ppo_clip", "token_mean"),
    "bnpo": ("ppo_clip", "token_mean"),
    "grpo": ("ppo_clip", "seq_mean_token_mean"),
    "dr_grpo": ("ppo_clip", "seq_mean_token_sum_norm"),
    "luspo": ("ppo_clip", "seq_mean_token_sum"),
    **{name: (name, "token_mean") for name in policy.LOSSES},
    **{name: (name, "seq_mean_token_mean") for name in ("gspo", "sapo", "gmpo", "sequence_clip")},
}


@dataclass(frozen=True)
class Traits:
    """What a policy loss asks of the trainer, and what can be said about it."""

    is_coupled: bool = False  # it compares the tokens of a whole step
    pulls_without_advantage: bool = False  # a token whose advantage is 0 still has a gradient
    draws: bool = False  # it takes a random generator
    reports_clipping: bool = False
    has_either_level: bool = False  # `importance_sampling_level` chooses between a ratio per token and per sequence
    is_per_sequence: bool = False


TRAITS = dict.fromkeys(policy.LOSSES, Traits()) | {
    "ppo_clip": Traits(reports_clipping=True, has_either_level=True),
    "gspo": Traits(reports_clipping=True, has_either_level=True, is_per_sequence=True),
    "cispo": Traits(reports_clipping=True, has_either_level=True),
    "sapo": Traits(has_either_level=True),
    "dro": Traits(pulls_without_advantage=True),
    "clip_cov": Traits(is_coupled=True, draws=True),
    "kl_cov": Traits(is_coupled=True, pulls_without_advantage=True),
}
# The fields that fill the parameters of losses.
LOSS_FIELDS = {
    "clip_low": "epsilon",
    "clip_high": "epsilon_high",
    "dual_clip": "delta",
    "tau_pos": "sapo_temperature_pos",
    "tau_neg": "sapo_temperature_neg",
    **{name: f"vespo_{name}" for name in ("k_pos", "lambda_pos", "k_neg", "lambda_neg")},
}
ADVANTAGE_FIELDS = {"scale": "scale_rewards", "gamma": "gamma", "lam": "lam"}
WITHOUT_GROUPS = ("gae", "reinforce_pp", "remax")
CORRECTIONS = [f"{level}_{mode}" for level in ("token", "sequence") for mode in ("truncate", "mask")]
CORRECTION_FIELDS = [f"vllm_importance_sampling_{name}" for name in ("mode", "clip_min", "clip_max", "normalize")]
ADAPTIVE_ENTROPY_FIELDS = ("entropy_target", "entropy_coef_delta", "entropy_coef_min", "entropy_coef_max")


@dataclass
class PolicyConfig(OnlineConfig, ReferenceConfig):
    _VALID_DICT_FIELDS: ClassVar = [*OnlineConfig._VALID_DICT_FIELDS, "loss_kwargs", "advantage_kwargs"]

    loss_type: str = option("dapo", f"One of {', '.join(LOSS_TYPES)}.")
    loss_aggregation: str | None = option(
        None, f"One of {', '.join(AGGREGATIONS)}. None takes the loss's own.", one_of(*AGGREGATIONS)
    )
    loss_kwargs: dict[str, Any] | str | None = option(None, "Parameters of the loss that have no option.")
    epsilon: float = option(Default(0.2), "How far a ratio may fall below 1. Each loss has its own default.", POSITIVE)
    epsilon_high: float | None = option(None, "How far it may rise. For cispo, the largest ratio (5).", POSITIVE)
    delta: float | None = option(None, "The largest ratio where the advantage is negative (dual clip).")
    importance_sampling_level: str = option(
        "token", "A ratio for each token, or sequence.", one_of("token", "sequence")
    )
    sapo_temperature_pos: float = option(1.0, "SAPO's tau for positive advantages.", POSITIVE)
    sapo_temperature_neg: float = option(1.05, "SAPO's tau for negative advantages.", POSITIVE)
    vespo_k_pos: float = option(2.0, "VESPO's power for positive advantages.", NOT_NEGATIVE)
    vespo_lambda_pos: float = option(3.0, "VESPO's decay for positive advantages.", POSITIVE)
    vespo_k_neg: float = option(3.0, "VESPO's power for negative advantages.", NOT_NEGATIVE)
    vespo_lambda_neg: float = option(2.0, "VESPO's decay for negative advantages.", POSITIVE)
    mask_truncated_completions: bool = option(False, "Leave completions that were cut short out of the loss.")
    off_policy_mask_threshold: float | None = option(
        None, "Drop bad completions that have drifted this far.", NOT_NEGATIVE
    )
    top_entropy_quantile: float = option(1.0, "Train on this share of the tokens, by entropy.", SHARE)
    entropy_coef: float = option(0.0, "The weight of an entropy bonus.", NOT_NEGATIVE)
    use_adaptive_entropy: bool = option(False, "Give that bonus only while the entropy is low, and adapt its weight.")
    entropy_target: float = option(0.2, "The mean entropy, in nats, up to which it is low.", NOT_NEGATIVE)
    entropy_coef_delta: float = option(0.005, "How far each step moves that weight.", NOT_NEGATIVE)
    entropy_coef_min: float = option(0.0, "The lowest that it falls to.", NOT_NEGATIVE)
    entropy_coef_max: float = option(1.0, "The highest that it rises to.", NOT_NEGATIVE)

    advantage_estimator: str = option("grpo", f"One of {', '.join(advantages.ESTIMATORS)}.")
    advantage_kwargs: dict[str, Any] | str | None = option(None, "Parameters of the estimator that have no option.")
    scale_rewards: str = option("group", "Divide by the spread of the group, the batch, or none.")
    multi_objective_aggregation: str = option(
        "sum_then_normalize",
        "normalize_then_sum is the gdpo estimator.",
        one_of("sum_then_normalize", "normalize_then_sum"),
    )
    gamma: float = option(1.0, "The discount of gae and reinforce_pp.", SHARE)
    lam: float = option(0.95, "GAE's lambda.", SHARE)
    normalize_advantages: bool = option(False, "Standardise the completions' advantages over the round.")
    reward_clip_range: list[float] | None = option(None, "The lowest and highest reward.")
    overlong_buffer: int | None = option(
        None, "Penalise the last this many tokens before the limit. 0 is off.", NOT_NEGATIVE
    )
    overlong_penalty: float = option(1.0, "That penalty, at the limit.", POSITIVE)

    beta: float = option(0.0, "The weight of the KL from the reference. At 0 there is no reference.", NOT_NEGATIVE)
    kl_in_reward: bool = option(False, "Take the KL off each token's reward, instead of adding it to the loss.")
    kl_estimator: str | None = option(
        None, "k1, abs, k2, k3 or k3+. None is k1 in the reward, and k3 in the loss.", one_of(*policy.KL_ESTIMATORS)
    )
    use_bias_correction_kl: bool = option(True, "Weight the KL in the loss by the ratio.")

    fork_at: str | None = option(
        None, "Branch most of a group off its first completions, at tokens or at turns.", one_of("tokens", "turns")
    )
    num_roots: int = option(2, "With `fork_at`, a group's completions that begin at the prompt.", POSITIVE)

    asynchronous: bool = option(False, "Keep episodes running across steps, and train on the groups that have ended.")
    max_staleness: int = option(4, "The most steps from an episode's start to its round.", POSITIVE, may_change=True)
    max_concurrent_rollouts: int = option(
        512, "The most episodes at once, if that is more than a round's.", POSITIVE, may_change=True
    )

    vllm_importance_sampling_correction: bool = option(True, "Weight by our probability over the generator's.")
    vllm_importance_sampling_mode: str = option(
        "sequence_mask", f"One of {', '.join(CORRECTIONS)}.", one_of(*CORRECTIONS)
    )
    vllm_importance_sampling_clip_min: float | None = option(None, "The lowest such weight.", NOT_NEGATIVE)
    vllm_importance_sampling_clip_max: float | None = option(3.0, "The highest such weight.", POSITIVE)
    vllm_importance_sampling_normalize: bool = option(False, "Divide those weights by their mean in the step.")
    rollout_rejection: str | None = option(
        None, "Leave out tokens on which the generator disagrees, as by token_k1.", one_of(*corrections.CRITERIA)
    )
    rollout_rejection_low: float | None = option(None, "Its lower bound, for k1.", POSITIVE)
    rollout_rejection_high: float | None = option(None, "Its upper bound.", POSITIVE)

    vllm_importance_sampling_cap: float | None = option(
        None, "An older name of `vllm_importance_sampling_clip_max`.", POSITIVE
    )

    def validate(self) -> None:
        super().validate()
        spellings = {"true": "group", "false": "none", "no": "none"}  # TRL takes booleans too
        self.scale_rewards = spellings.get(str(self.scale_rewards).lower(), self.scale_rewards)
        self.require_one_of("scale_rewards", ("group", "batch", "none"))
        self.require_one_of("loss_type", tuple(LOSS_TYPES))
        self.require_one_of("advantage_estimator", tuple(advantages.ESTIMATORS))
        self.refuse_idle(self.multi_objective_aggregation == "normalize_then_sum", "advantage_estimator")
        self.vllm_importance_sampling_clip_max = (
            self.vllm_importance_sampling_cap or self.vllm_importance_sampling_clip_max
        )
        self._settle_bounds()
        self._check_parameters(self.loss, LOSS_FIELDS, "loss_kwargs")
        self._check_parameters(advantages.ESTIMATORS[self.estimator], ADVANTAGE_FIELDS, "advantage_kwargs")
        self.refuse_idle(self.loss is policy.cispo, "epsilon")
        self.refuse_idle(not self.traits.has_either_level, "importance_sampling_level")
        self.refuse_idle(not self.beta, "kl_in_reward", "kl_estimator")
        self.refuse_idle(self.kl_in_reward, "use_bias_correction_kl")
        self.refuse_idle(not self.use_adaptive_entropy, *ADAPTIVE_ENTROPY_FIELDS)
        self.require("entropy_coef_min", self.entropy_coef_min <= self.entropy_coef_max, "at most `entropy_coef_max`")
        self._check_forking()
        self.refuse_idle(not self.asynchronous, "max_staleness", "max_concurrent_rollouts")
        self.refuse_idle(self.asynchronous, "vllm_overlap")
        can_correct = self.corrects_rollouts or not self.asynchronous
        self.require(
            "asynchronous", can_correct, "off without `vllm_importance_sampling_correction`, or with a grammar"
        )
        is_ahead = self.max_staleness >= self.steps_per_round or not self.asynchronous
        self.require("max_staleness", is_ahead, f"at least a round's {self.steps_per_round} steps")
        self.refuse_idle(not self.overlong_buffer, "overlong_penalty")
        self.refuse_idle(not self.corrects_rollouts, *CORRECTION_FIELDS)
        self.refuse_idle(not self.rollout_rejection, "rollout_rejection_low", "rollout_rejection_high")
        self.refuse_idle(not str(self.rollout_rejection).endswith("k1"), "rollout_rejection_low")
        self.refuse_idle(self.estimator == "gdpo", "reward_clip_range", "overlong_buffer")
        is_dropped = self.estimator == "gdpo" and self.kl_in_reward and self.beta > 0
        self.require("kl_in_reward", not is_dropped, "false for gdpo, which reads each reward and not their sum")
        if not self.beta and self.use_bias_correction_kl != type(self).use_bias_correction_kl:
            logger.info("`use_bias_correction_kl` has no effect, since `beta` is 0.")
        if self.importance_sampling_level == "sequence" and self.loss_type in ("bnpo", "dr_grpo", "dapo"):
            logger.warning(
                f"{self.loss_type} adds a sequence's ratio up over its tokens, so longer answers count for more. "
                "GSPO as published is `loss_type=gspo`."
            )
        if self.has_grammar and self.vllm_importance_sampling_correction:
            logger.warning(
                "With structured outputs, vLLM's log-probs are over the tokens that the grammar allows, and cannot be "
                "compared with the trainer's. So `vllm_importance_sampling_correction` is off."
            )
        if self.rollout_rejection:
            self.require("rollout_rejection", not self.has_grammar, "left out with structured outputs")
            self.require("rollout_rejection_high", self.rollout_rejection_high is not None, "set")
        highest = 1 + (self.epsilon_high or self.epsilon)
        self.require("delta", self.delta is None or self.delta >= highest, f"at least {highest:g}")
        bounds = self.reward_clip_range
        self.require(
            "reward_clip_range", not bounds or (len(bounds) == 2 and bounds[0] < bounds[1]), "a low and a high"
        )
        is_short = (self.overlong_buffer or 0) <= self.max_completion_length
        self.require("overlong_buffer", is_short, "at most `max_completion_length`")
        is_enough = self.num_generations > 1 or self.estimator in WITHOUT_GROUPS
        self.require("num_generations", is_enough, f"at least 2, as {self.estimator} compares a prompt's completions")

    def upper_bound(self) -> float | None:
        """A method's own `epsilon_high`, for the losses that it was chosen for."""
        return None

    def _check_forking(self) -> None:
        self.refuse_idle(not self.fork_at, "num_roots")
        if not self.fork_at:
            return
        self.require("num_roots", 1 < self.num_roots < self.num_generations, "at least 2, and below `num_generations`")
        self.require("advantage_estimator", self.estimator == "grpo", "grpo with `fork_at`, which values the nodes")
        self.require("scale_rewards", self.scale_rewards != "batch", "group or none with `fork_at`")
        restarts_grammar = self.has_grammar and self.fork_at == "tokens"
        self.require("fork_at", not restarts_grammar, "turns with structured outputs, which cannot begin amid a turn")
        names = ("overlong_buffer", "kl_in_reward", "normalize_advantages", "advantage_kwargs", "asynchronous")
        for name in (*names, "vllm_overlap", "mask_truncated_completions"):
            self.require(name, not getattr(self, name), "off with `fork_at`")

    def _settle_bounds(self) -> None:
        """Each loss clips another quantity, so a bound that the user left out is that loss's own."""
        parameters = inspect.signature(self.loss).parameters
        if "clip_high" not in parameters:
            return
        low, high = parameters["clip_low"].default, parameters["clip_high"].default
        if isinstance(self.epsilon, Default) and low is not None:
            self.epsilon = Default(low)
        has_preset = isinstance(type(self).epsilon_high, Default)
        if isinstance(self.epsilon_high, Default) or (self.epsilon_high is None and not has_preset):
            is_uneven = isinstance(self.epsilon, Default) and low not in (None, high)
            bound = self.upper_bound() or (high if is_uneven else None)
            self.epsilon_high = None if bound is None else Default(bound)

    def to_dict(self) -> dict[str, Any]:
        return {
            name: float(value) if isinstance(value, Default) else value for name, value in super().to_dict().items()
        }

    @property
    def loss(self) -> Callable[..., Any]:
        return policy.LOSSES[LOSS_TYPES[self.loss_type][0]]

    @property
    def traits(self) -> Traits:
        return TRAITS[self.loss.__name__]

    @property
    def aggregation(self) -> str:
        return self.loss_aggregation or LOSS_TYPES[self.loss_type][1]

    @property
    def estimator(self) -> str:
        return "gdpo" if self.multi_objective_aggregation == "normalize_then_sum" else self.advantage_estimator

    @property
    def has_entropy_bonus(self) -> bool:
        return self.entropy_coef > 0 or self.use_adaptive_entropy

    @property
    def corrects_rollouts(self) -> bool:
        may_differ = self.use_vllm or self.asynchronous
        return may_differ and self.vllm_importance_sampling_correction and not self.has_grammar

    @property
    def forking(self) -> Forking | None:
        return Forking(self.num_roots, self.fork_at) if self.fork_at else None

    @property
    def stale_steps(self) -> int:
        return self.max_staleness if self.asynchronous else super().stale_steps

    @property
    def needs_generator_logps(self) -> bool:
        return self.corrects_rollouts or bool(self.rollout_rejection) or self.fork_at == "tokens"

    def loss_options(self) -> dict[str, Any]:
        options = self._options_for(self.loss, LOSS_FIELDS)
        if self.loss is policy.cispo:
            options = {"clip_low": None, "clip_high": (self.epsilon_high or 5.0) - 1}
        elif "clip_high" in options:
            options["clip_high"] = self.epsilon_high or self.epsilon
        return options | dict(self.loss_kwargs or {})  # type: ignore[arg-type]

    def advantage_options(self) -> dict[str, Any]:
        options = self._options_for(advantages.ESTIMATORS[self.estimator], ADVANTAGE_FIELDS)
        return options | dict(self.advantage_kwargs or {})  # type: ignore[arg-type]

    def _options_for(self, function: Callable[..., Any], names: dict[str, str]) -> dict[str, Any]:
        return {
            name: getattr(self, field)
            for name, field in names.items()
            if name in inspect.signature(function).parameters
        }

    def _check_parameters(self, function: Callable[..., Any], names: dict[str, str], extra: str) -> None:
        _, *parameters = (
            name for name in inspect.signature(function).parameters if name not in ("generator", "weights")
        )
        self.refuse_idle(True, *(field for name, field in names.items() if name not in parameters))
        self.require(extra, not isinstance(getattr(self, extra), str), "a JSON object")
        for name, value in (getattr(self, extra) or {}).items():
            if name not in parameters:
                raise InputError(
                    f"`{extra}` has `{name}`, which {function.__name__} lacks.{did_you_mean(name, parameters)}"
                )
            if name in names and not (function is policy.cispo and name == "clip_low"):
                refuse_idle(self, True, f"and `{name}` in `{extra}` are the same parameter. Give it once", names[name])
            choices = {"whiten_level": ("sequence", "token"), "scale": ("group", "batch", "none")}.get(name)
            if value not in choices if choices else not isinstance(value, int | float | None):
                raise InputError(
                    f"In `{extra}`, `{name}` must be {' or '.join(choices or ['a number'])}, not {value!r}."
                )
