"""The settings of Exploration Effort Partitioning. The defaults have the original's scale, for Atari."""

from dataclasses import dataclass
from typing import Literal, get_args

from resim_envs.runs.flags import require_within

Rule = Literal["schedule", "distance", "visit-rate", "combined"]
PelletInput = Literal["value", "binary"]
SUBGOAL_LIMIT = 1000
MAX_STEPS = 10**12
MAX_BATCH = 65_536


@dataclass
class SubgoalSettings:
    """How subgoals are found and rewarded. Steps count the transitions of all sub-environments, unless noted."""

    effort_steps: int = 2_000_000
    """steps that the effort model is trained on, which should be random play; then it is frozen"""
    subgoals_start: int | None = None
    """the step at which the search for subgoals begins; by default when the effort model is frozen"""
    effort_buffer_size: int = 50_000
    """the newest frames that the effort model samples its pairs from"""
    effort_train_frequency: int = 4
    """steps between updates of the effort model"""
    effort_batch_size: int = 32
    """pairs of states in one update of the effort model"""
    effort_learning_rate: float = 6.25e-5
    """Adam's learning rate for the effort model"""
    effort_target_updates: int = 2500
    """updates of the effort model between copies to its target network"""
    effort_standardise: bool = False
    """standardize each pixel or entry of the effort model's input, which makes rare states distant"""
    check_frequency: int = 4
    """one sub-environment's steps between two lookups of the nearest subgoal"""
    ending_margin: int = 30
    """an episode's last steps, which may show a death and yield no candidate"""
    admission: Rule = "schedule"
    """the rule that turns a candidate into a subgoal"""
    candidates: int = 1
    """candidates examined at once, each near another subgoal"""
    schedule_period: int = 20_000
    """schedule: steps until the first addition"""
    schedule_growth: float = 1.2
    """schedule: each period is this many times the last"""
    review_period: int = 1250
    """other rules: steps between two nominations of candidates"""
    tail_threshold: float = 0.01
    """distance, combined: admit a candidate if a distance as great as its own is less probable than this"""
    relative_visit_rate: bool = False
    """visit-rate, combined: the threshold is half the visit rate of the candidate's nearest subgoal"""
    max_subgoals: int = 100
    """the limit on subgoals, the start included"""
    pellet_scale: float = 1.0
    """the value of an unvisited subgoal's pellet (beta)"""
    pellet_input: PelletInput = "value"
    """how a collected pellet appears in the observation: as its current value, or as 1"""
    clip_rewards: bool = False
    """clip the task's reward to [-1, 1] before a pellet is added, as is the convention for Atari"""
    effort_least_spread: float = 0.05
    """with effort_standardise: the lower bound of the standard deviation; less makes rare states more distant"""
    convolutions: bool = True
    """encode images of at least 36 x 36 pixels by a CNN; otherwise they are flattened"""

    def __post_init__(self) -> None:
        for name, choices in (("admission", get_args(Rule)), ("pellet_input", get_args(PelletInput))):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} is {getattr(self, name)!r}; choose one of {', '.join(choices)}")
        require_within(self, 1, MAX_STEPS, "effort_steps effort_train_frequency effort_buffer_size")
        require_within(self, 1, MAX_BATCH, "effort_batch_size")
        require_within(self, 1, MAX_STEPS, "effort_target_updates check_frequency schedule_period review_period")
        require_within(self, 0, MAX_STEPS, "effort_learning_rate ending_margin pellet_scale subgoals_start")
        require_within(self, 1, SUBGOAL_LIMIT, "max_subgoals candidates")
        require_within(self, 1, 1000, "schedule_growth")
        require_within(self, 1e-4, MAX_STEPS, "effort_least_spread")
        require_within(self, 0, 1, "tail_threshold")
        if self.relative_visit_rate and self.admission not in ("visit-rate", "combined"):
            raise ValueError(f"relative_visit_rate needs the admission visit-rate or combined, not {self.admission}")

    @property
    def search_start(self) -> int:
        """The step at which the search for subgoals begins."""
        return self.effort_steps if self.subgoals_start is None else self.subgoals_start
