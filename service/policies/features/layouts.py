"""Each set of features by name: its version, and the widths that its networks read."""

from typing import NamedTuple

from service.policies.architecture import FeatureSetName
from service.policies.dispatch import descendants, features
from service.policies.features import candidate_features

# Stored models and transitions name the version that they were made with. A change of meaning
# needs a new version beside these.
FEATURE_VERSION, DISPATCH_FEATURE_VERSION = 1, 2


class Layout(NamedTuple):
    stored_name: str
    node_width: int
    candidate_width: int


LAYOUTS: dict[FeatureSetName, Layout] = {
    "default": Layout(f"default/{FEATURE_VERSION}", 10, len(candidate_features.NAMES)),
    "paper": Layout(f"paper/{FEATURE_VERSION}", 7, 0),
    # Its critics read the default nodes, which are as wide as its actors' own.
    "dispatch": Layout(
        f"dispatch/{DISPATCH_FEATURE_VERSION}",
        descendants.NODE_WIDTH,
        features.TASK_FEATURES + features.CANDIDATE_WIDTH,
    ),
}
