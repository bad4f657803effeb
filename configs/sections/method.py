"""The keys of `method`, a section for each block. docs/method-blocks.md defines the symbols."""

from typing import Any, Literal

from msgspec import field

from offbeat.configs.sections.base import (
    Count,
    CountOrZero,
    NonNegative,
    Number,
    Portion,
    Positive,
    Samples,
    Section,
    Share,
    Text,
    Unit,
)

GROUP_BASELINES = ("group_mean", "loo", "length_weighted", "best_gap")
SURVEYED_BASELINES = ("soft_value", "tracker")  # they sample each prompt before training
# These are no policy gradient, and hold on data from any policy. Each has its aggregation.
DIRECT_LOSSES = {"regress": "seq_mean", "gvpo": "group_mean", "dpo": "group_mean", "nll": None}


class OverlongConfig(Section, frozen=True):
    factor: NonNegative = 0.0
    """R falls by up to this, linearly over the last tokens before L."""
    buffer: Count | None = None
    """How many those are. Default: L/5."""


class ShapingConfig(Section, frozen=True):
    weight: NonNegative = 1.0
    """Multiplies R."""
    overlong: OverlongConfig = OverlongConfig()
    truncated_scale: Unit = 1.0
    """Multiplies R if L cut the episode."""
    kl: NonNegative = 0.0
    """Each token earns this times lref − lo."""
    ranked_guesses: bool = False
    """Your prompt asks for a JSON list of up to 64 distinct guesses, and `reward` judges each. Of
    n, with the first above 0 at rank j, R = 1 + 1/√(n·j). With none, 1 − 1/n, and with no such
    list, −1."""


class FilterConfig(Section, frozen=True):
    zero_variance: bool = False
    """[Replace](architecture.md#dynamic-sampling) groups whose unshaped rewards are equal."""
    mean_band: tuple[Number, Number] | None = None
    """Replace groups whose mean is outside `[low,high]`."""
    max_batches: Count = 10
    """Batches' worth of refused groups after which a step stops sampling."""
    mask_truncated: bool = False
    """A cut episode has no loss, and still counts in its group."""
    keep_top: Samples | None = None
    """Only so many of a group count."""
    keep_by: Literal["length", "reward_per_token"] = "length"
    """The shortest, or the best by `reward_per_token`."""
    replay: CountOrZero = 0
    """Store so many groups, by Σ abs(R − mean), to draw in place of flat ones. They obey
    `staleness.max_lag`, so fresh groups are admitted at half of it."""
    uncertainty: bool = False
    """Draw a prompt with the weight √(v(1 − v)) + 0.05, where v is its tracked baseline."""
    predicted_flat: Portion | None = None
    """[Skip a task](improving.md#choosing-prompts-in-training) if its group's rewards are predicted
    to be equal with at least this chance."""

    @property
    def resamples(self) -> bool:
        return self.zero_variance or self.mean_band is not None


class AdvantageConfig(Section, frozen=True):
    baseline: Literal[
        "group_mean",
        "none",
        "batch_mean",
        "loo",
        "length_weighted",
        "greedy",
        "best_gap",
        "soft_value",
        "tracker",
    ] = "group_mean"
    """Or `none`, `batch_mean`, `loo` (the others' mean), `length_weighted`, `best_gap` (only the
    best has an advantage: its lead), `greedy` (the reward of one more episode at temperature 0),
    `soft_value` or `tracker`."""
    scale: Literal["group_std", "none", "batch_std", "active_share"] = "group_std"
    """Or `none`, `batch_std`, or `active_share`: the share of samples whose groups have unequal
    rewards."""
    whiten: Literal["none", "sample", "token"] = "none"
    """Standardise over the batch, by `sample` or by `token`."""
    per_reward: bool = False
    """Normalise each named reward on its own, and add them."""
    weights: dict[Text, Number] = field(default_factory=dict)
    """Which names, with their weights. It is needed if they don't add up to the reward. Default:
    all 1."""
    survey_samples: Samples = 8
    """For `soft_value` and `tracker`, the starting model's samples of each prompt before step 1."""
    softness: Positive = 0.5
    """`soft_value` is b·log mean exp(R/b) of those. A prompt with no reward above 0 is left out."""
    forgetting: Portion = 0.875
    """`tracker` is a Beta mean of rewards from 0 to 1, whose counts fade by this at each use. SPO's
    rate that follows the policy's drift is not built."""


class CreditConfig(Section, frozen=True):
    kind: Literal["broadcast", "return", "gae", "token_baseline", "step_groups"] = "broadcast"
    """Each token gets its sample's A. The others replace baseline and scale: `return`; `gae`, with
    a critic; `token_baseline`, the return less the group's at that position, weighted by the
    gradient's energy so far; `step_groups`."""
    gamma: Unit = 1.0
    """The discount for each token, or under `step_groups` for each turn."""
    lam: Unit = 1.0
    """GAE's λ."""
    alpha: Positive | None = None
    """Makes λ = 1 − 1/max(α·length, 1)."""
    lam_value: Unit | None = None
    """For the critic's targets. Default: as λ."""
    step_weight: NonNegative = 1.0
    """`step_groups` adds this times a turn's return, standardised among the group's turns whose
    observation has the same tokens. An episode's whole reward counts as its last turn's."""


class CriticConfig(Section, frozen=True):
    lr_factor: Positive = 10.0
    """The critic's learning rate, over the policy's."""
    clip: Positive = 0.5
    """Its loss is the larger squared error, halved, of its value and of that held so near to the
    old one."""


class RatioConfig(Section, frozen=True):
    anchor: Literal["old", "behaviour"] = "old"
    """lo, or `behaviour`: lb."""
    level: Literal["token", "sequence"] = "token"
    """Or `sequence`: r is the sample's geometric mean."""


class ClipConfig(Section, frozen=True):
    low: Unit = 0.2
    """Where A < 0, r is held above 1 − this."""
    high: NonNegative = 0.2
    """Where A > 0, r is held below 1 + this."""
    dual: Positive | None = None
    """Where A < 0, r is held below this."""


class CispoConfig(Section, frozen=True):
    min: NonNegative = 0.0
    """The least weight c."""
    max: Positive = 5.0
    """The bound itself, as in TRL. verl's is 1 + `clip_ratio_high`."""


class SapoConfig(Section, frozen=True):
    tau_positive: Positive = 1.0
    """τ where A > 0."""
    tau_negative: Positive = 1.05
    """τ elsewhere."""


class GmpoConfig(Section, frozen=True):
    eps: Positive = 0.4
    """The bound on each d."""


class BandConfig(Section, frozen=True):
    min: NonNegative = 0.7
    """The least r that counts."""
    max: Positive = 6.0
    """The most r that counts."""


class DppoConfig(Section, frozen=True):
    divergence: Literal["tv", "kl"] = "tv"
    """The change in the token's probability, or `kl`, the binary KL."""
    limit: Positive | None = None
    """The divergence past which a token has no gradient. Default: 0.15, or 0.05 for `kl`."""
    cap: Positive = 20.0
    """The most weight c."""


class VespoConfig(Section, frozen=True):
    positive: tuple[NonNegative, NonNegative] = (2.0, 3.0)
    """n and b where A ≥ 0."""
    negative: tuple[NonNegative, NonNegative] = (3.0, 2.0)
    """n and b where A < 0."""


class SurrogateConfig(Section, frozen=True):
    kind: Literal[
        "clip",
        "pg",
        "is",
        "cispo",
        "sapo",
        "gmpo",
        "topr",
        "band",
        "dppo",
        "vespo",
        "dro",
        "regress",
        "gvpo",
        "dpo",
        "nll",
    ] = "clip"
    """A row of the next table."""
    clip: ClipConfig = ClipConfig()
    cispo: CispoConfig = CispoConfig()
    sapo: SapoConfig = SapoConfig()
    gmpo: GmpoConfig = GmpoConfig()
    band: BandConfig = BandConfig()
    dppo: DppoConfig = DppoConfig()
    vespo: VespoConfig = VespoConfig()
    beta: Positive = 0.1
    """β."""


class Gate(Section, frozen=True):
    statistic: Literal["ratio", "k2", "k3", "abs", "bkl", "bkl_both"]
    level: Literal["token", "seq_sum", "seq_mean", "seq_max"] = "token"
    min: NonNegative | None = None
    max: NonNegative | None = None


class CorrectionConfig(Section, frozen=True):
    weight: Literal["token", "sequence", "none"] = "token"
    """exp(z), or `sequence`: exp(Σ z), or `none`."""
    cap: Positive | None = 2.0
    """The weight's upper limit, or null."""
    gates: dict[Text, Gate] = field(default_factory=dict)
    """By name, as in `method.correction.gates.mine={statistic:k3,level:seq_mean,max:0.01}`. A token
    outside `min` to `max` loses its gradient."""
    negative_drift: NonNegative | None = None
    """So does a sample with A < 0 whose mean lb − lp is above this."""


class ClipCovConfig(Section, frozen=True):
    share: Share = 0.0
    """This share loses it, at least one token, drawn from unclipped ones whose covariance of A and
    lp is in range."""
    min: Number = 1.0
    """The low end of that range."""
    max: Number = 5.0
    """Its high end."""


class KlCovConfig(Section, frozen=True):
    share: Share = 0.0
    """This share, with the most covariance, has coef·abs(d) added."""
    coef: Positive = 1.0
    """The weight of that penalty."""


class SelectConfig(Section, frozen=True):
    top_entropy: Portion | None = None
    """Only this share of an update's tokens keeps it, with those within 1e-5 of the cut."""
    clip_cov: ClipCovConfig = ClipCovConfig()
    kl_cov: KlCovConfig = KlCovConfig()
    second_moment: Positive | None = None
    """Tokens lose it in order of z², until the rest's mean is under this. M2PO's paper uses lp −
    lb, and only tokens that moved in A's direction."""

    @property
    def is_used(self) -> bool:
        return any((self.top_entropy, self.clip_cov.share, self.kl_cov.share, self.second_moment))


class KlConfig(Section, frozen=True):
    coef: NonNegative = 0.0
    """Of a KL term to the reference, with u = lref − lp."""
    estimator: Literal["k1", "k2", "k3"] = "k3"
    """exp u − 1 − u, or `k2`: u²/2, or `k1`: −u."""
    weight: Literal["none", "ratio", "score"] = "none"
    """Times r (`ratio`), or a factor of 1 with lp's gradient (`score`)."""


class EntropyConfig(Section, frozen=True):
    coef: NonNegative = 0.0
    """Of an entropy bonus. A control starts from it, and acts once a batch."""
    control: Literal["none", "target", "range"] = "none"
    """Or `target` or `range`."""
    target: NonNegative = 0.2
    """After a step at or under it, the bonus is on and grows by 0.005, up to 1. After any other it
    is off and shrinks."""
    range: tuple[NonNegative, NonNegative] = (0.05, 0.23)
    """From step 30, the coefficient moves by 0.001 for each nat outside, within 1e-5 to 3e-3."""
    drop: Share = 0.0
    """The least likely share of the vocabulary, which this entropy leaves out."""

    @property
    def is_used(self) -> bool:
        return self.coef > 0 or self.control != "none"


class ReferenceConfig(Section, frozen=True):
    kind: Literal["auto", "frozen", "bema"] = "auto"
    """The starting model, if a term needs it. `frozen` keeps it for your own function. `bema`
    follows the policy."""
    every: Count = 400
    """Steps. At step s, an average moves (10 + s)^−0.5 of the way to the weights. The reference is
    that, plus (10 + s)^−0.2 of their change since the start."""


class TeacherConfig(Section, frozen=True):
    path: Text | None = None
    """A [teacher](methods.md#distillation)."""
    url: Text | None = None
    """An SGLang server that has it already."""
    coef: Positive = 1.0
    """Of its term."""
    top_k: Samples | None = None
    """Use its likeliest tokens, renormalised, and not the sampled one."""


class CustomConfig(Section, frozen=True):
    advantage: Text | None = None
    """[`FILE.py:FUNCTION`](methods.md#your-own-advantage-or-loss)."""
    loss: Text | None = None
    """Likewise."""
    params: dict[str, Any] = field(default_factory=dict)
    """Their keyword arguments."""


class MethodConfig(Section, frozen=True):
    name: Text = "grpo"
    """The presets in use, joined by `+`."""
    reward: ShapingConfig = ShapingConfig()
    filter: FilterConfig = FilterConfig()
    advantage: AdvantageConfig = field(default_factory=AdvantageConfig)
    credit: CreditConfig = CreditConfig()
    critic: CriticConfig = CriticConfig()
    ratio: RatioConfig = RatioConfig()
    surrogate: SurrogateConfig = SurrogateConfig()
    correction: CorrectionConfig = field(default_factory=CorrectionConfig)
    select: SelectConfig = SelectConfig()
    kl: KlConfig = KlConfig()
    entropy: EntropyConfig = EntropyConfig()
    positive_nll: NonNegative = 0.0
    """Of the mean −lp over the tokens of samples with R > 0."""
    observation_nll: NonNegative = 0.0
    """Of −lp on what others wrote after the model's first turn, the template's tokens included."""
    aggregate: Literal["token_mean", "seq_mean", "seq_sum", "const", "group_mean"] = "token_mean"
    """Or the mean over samples of their mean (`seq_mean`), their sum (`seq_sum`), or their sum over
    L (`const`). `group_mean` is the mean over groups of their samples' means added up."""
    reference: ReferenceConfig = ReferenceConfig()
    routing: Literal["auto", "sampler", "old"] = "auto"
    """Replay the engine's experts if there are any. `sampler` insists on that, and `old` replays
    the learner's own from before the batch."""
    teacher: TeacherConfig = TeacherConfig()
    custom: CustomConfig = field(default_factory=CustomConfig)

    @property
    def is_supervised(self) -> bool:
        """It trains on given answers."""
        return self.surrogate.kind in ("nll", "dpo")

    @property
    def has_critic(self) -> bool:
        return self.credit.kind == "gae"

    @property
    def reads_reference(self) -> bool:
        return bool(self.kl.coef or self.reward.kl) or self.surrogate.kind in ("regress", "dpo")

    @property
    def has_reference(self) -> bool:
        return self.reads_reference or self.reference.kind != "auto"

    @property
    def has_baseline(self) -> bool:
        """`advantage.baseline` and `advantage.scale` are in use."""
        return self.credit.kind == "broadcast" and not (self.custom.advantage or self.is_supervised)

    @property
    def samples_baseline(self) -> bool:
        """A prompt's baseline comes from samples that don't train."""
        return self.advantage.baseline in ("greedy", *SURVEYED_BASELINES)

    @property
    def fewest_samples(self) -> int:
        """That a group needs to train."""
        advantage = self.advantage
        compares = advantage.baseline in GROUP_BASELINES or advantage.scale in (
            "group_std",
            "active_share",
        )
        is_relative = self.credit.kind in ("token_baseline", "step_groups")
        return 1 + (
            (self.has_baseline and compares) or is_relative or self.aggregate == "group_mean"
        )

    @property
    def has_batch_statistics(self) -> bool:
        """One group's gradient depends on another's, beyond a common denominator."""
        advantage = self.advantage
        return (
            advantage.baseline == "batch_mean"
            or advantage.scale in ("batch_std", "active_share")
            or advantage.whiten != "none"
            or advantage.per_reward  # the batch settles the names of its rewards
            or self.select.is_used
            or self.positive_nll > 0
        )

    @property
    def ignores_flat_groups(self) -> bool:
        """A group of equal rewards adds nothing but its size."""
        return (
            self.has_baseline
            and self.advantage.baseline in GROUP_BASELINES
            and self.surrogate.kind not in ("dro", *DIRECT_LOSSES)
            and not (self.has_batch_statistics or self.has_reference)
            and not (self.entropy.is_used or self.observation_nll)
            and not (self.teacher.path or self.custom.loss)
        )
