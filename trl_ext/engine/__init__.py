"""Token sequences and a model in, per-token log-probabilities out. Needs only torch and transformers."""

from trl_ext.engine.engine import Engine
from trl_ext.engine.packs import Plan
from trl_ext.engine.request import Divergence, Request, Teacher
from trl_ext.engine.scalar import ScalarEngine
from trl_ext.engine.scores import Scores

__all__ = ["Divergence", "Engine", "Plan", "Request", "ScalarEngine", "Scores", "Teacher"]
