"""Clustering the tracks of a video by person."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, product

import numpy as np

from facenym.analysis.analyzer import FaceAnalyzer
from facenym.analysis.face import Face, create_face
from facenym.geometry import l2_normalize
from facenym.identity.comparator import get_comparator
from facenym.identity.matching import STRICT_POLICY
from facenym.models.registry import STEERING_RECOGNIZER
from facenym.tracking.track import Track
from facenym.types import Array

MIN_STABLE_TRACK_S = 0.35
_CERTAIN_SCORE = 6
_LIKELY_SCORE = 3.5
_INTERLEAVED_SCORE = 7.5
"""Above this calibrated score, tracks are joined even if their time ranges overlap, unless they share a frame."""
_WEAK_SCORE = 1.3
"""Enough for a cluster whose tracks are short, or that continues a track of the other cluster."""
_SHORT_TRACK_S = 1.0
_MAX_BOUNDARY_OVERLAP_S = 0.05
_MAX_VIEW_COUNT = 4
_MIN_CANDIDATE_COSINE = 0.2
"""Clusters that are less similar get no calibrated score, which saves most of the time."""


@dataclass(eq=False)
class TrackCluster:
    """The tracks of one person in one video, the clearest first."""

    tracks: list[Track] = field(default_factory=list)
    is_fragment: bool = False
    """Only briefly visible, next to another face: probably half of a face as one person passes another."""
    is_unrecognized: bool = False
    """One track that was always too small or too far turned to be compared with any person."""
    _embedding_sum: Array = field(default_factory=lambda: np.zeros(1))

    @property
    def embedding(self) -> Array:
        """The quality-weighted mean unit embedding."""
        return l2_normalize(self._embedding_sum)

    @property
    def longest_track_s(self) -> float:
        """The duration of the longest track."""
        return max(track.end - track.start for track in self.tracks)

    def add_tracks(self, tracks: list[Track]) -> None:
        """Append `tracks`, and add them to the embedding."""
        self.tracks += tracks
        self._embedding_sum = self._embedding_sum + _sum_embeddings(tracks)

    def update_embedding(self) -> None:
        """Include the views that the tracks have gained since they were added."""
        self._embedding_sum = _sum_embeddings(self.tracks)

    def shares_frame(self, tracks: list[Track]) -> bool:
        """Return whether one of `tracks` was ever replaceable in the same frame as a track of this cluster."""
        track_ids = {track.id for track in self.tracks}
        return any(not track_ids.isdisjoint(track.concurrent_ids) for track in tracks)

    def overlaps_in_time(self, tracks: list[Track]) -> bool:
        """Return whether `tracks` are visible at the same time as this cluster, and so show another person."""
        pairs = product(_select_stable_tracks(self.tracks), _select_stable_tracks(tracks))
        return self.shares_frame(tracks) or any(
            min(a.end - b.start, b.end - a.start) > _MAX_BOUNDARY_OVERLAP_S for a, b in pairs
        )

    def is_successor_of(self, other: TrackCluster) -> bool:
        """Return whether a track of this cluster starts where a track of `other` ended."""
        return not {track.predecessor_id for track in self.tracks}.isdisjoint(track.id for track in other.tracks)

    def is_certain_member(self, track: Track) -> bool:
        """Return whether `track` is similar enough to the clearest track to stay real if this person is kept."""
        if track is self.tracks[0]:
            return True
        return bool(
            _score_embeddings(self.tracks[0].mean_features[0][None], track.mean_features[0])[0]
            >= STRICT_POLICY.get_min_score()
        )

    def create_best_face(self, analyzer: FaceAnalyzer) -> Face:
        """Return the best view, with the embedding and traits averaged over all views, and a few more views."""
        views = islice((view for track in self.tracks for view in track.iter_views()), _MAX_VIEW_COUNT)
        best_face, *other_faces = (create_face(analyzer, *view) for view in views)
        features = self.embedding, self.tracks[0].mean_features[1]
        return replace(best_face, track_features=features, track_views=other_faces)


class TrackClusters:
    """The clusters of one video. `by_track` maps a track's id to its cluster."""

    def __init__(self, tracks: Iterable[Track] = ()):
        """Cluster the finished `tracks`. Certain links come first, so that an uncertain track sees every cluster."""
        self.clusters: list[TrackCluster] = []
        self.by_track: dict[int, TrackCluster] = {}
        for track in sorted((track for track in tracks if track.total_quality), key=lambda track: -track.total_quality):
            self.add_track(track, _CERTAIN_SCORE)
        for cluster in self.clusters[::-1]:
            self._merge_cluster(cluster)

    def add_track(self, track: Track, threshold: float = _LIKELY_SCORE) -> TrackCluster:
        """Add `track` to the nearest cluster above the score `threshold`, or to a new one, and return that cluster."""
        if (cluster := self._find_nearest(track.mean_features[0], [track], threshold)) is None:
            self.clusters.append(cluster := TrackCluster())
        self._assign_tracks(cluster, [track])
        return cluster

    def has_certain_match(self, track: Track) -> bool:
        """Return whether `track` certainly belongs to an existing cluster."""
        return self._find_nearest(track.mean_features[0], [track], _CERTAIN_SCORE) is not None

    def _merge_cluster(self, cluster: TrackCluster) -> None:
        threshold = _WEAK_SCORE if cluster.longest_track_s < _SHORT_TRACK_S else _LIKELY_SCORE
        match = self._find_nearest(cluster.embedding, cluster.tracks, threshold, cluster)
        if not match and (match := self._find_nearest(cluster.embedding, cluster.tracks, _WEAK_SCORE, cluster)):
            match = match if match.is_successor_of(cluster) or cluster.is_successor_of(match) else None
        if match:
            self.clusters.remove(cluster)
            self._assign_tracks(match, cluster.tracks)
        elif cluster.longest_track_s < MIN_STABLE_TRACK_S:
            stable_clusters = (other for other in self.clusters if other.longest_track_s >= MIN_STABLE_TRACK_S)
            cluster.is_fragment = any(other.overlaps_in_time(cluster.tracks) for other in stable_clusters)

    def _assign_tracks(self, cluster: TrackCluster, tracks: list[Track]) -> None:
        cluster.add_tracks(tracks)
        self.by_track |= {track.id: cluster for track in tracks}

    def _find_nearest(
        self, embedding: Array, tracks: list[Track], threshold: float, excluded: TrackCluster | None = None
    ) -> TrackCluster | None:
        embeddings = np.reshape([cluster.embedding for cluster in self.clusters], (-1, len(embedding)))
        candidates = np.flatnonzero(embeddings @ embedding > _MIN_CANDIDATE_COSINE)
        scores = _score_embeddings(embeddings[candidates], embedding)
        for index in np.argsort(-scores)[: (scores > threshold).sum()]:
            cluster = self.clusters[candidates[index]]
            conflicts = cluster.shares_frame if scores[index] > _INTERLEAVED_SCORE else cluster.overlaps_in_time
            if cluster is not excluded and not conflicts(tracks):
                return cluster
        return None


def get_co_occurrence(clusters: Sequence[TrackCluster]) -> Array:
    """Return the (N, N) matrix of whether two of `clusters` are visible at the same time."""
    return np.array([[first.overlaps_in_time(second.tracks) for second in clusters] for first in clusters], bool)


def _score_embeddings(embeddings: Array, reference: Array) -> Array:
    """Return the (N,) calibrated scores of the (N, D) `embeddings` against the (D,) `reference`."""
    return get_comparator(STEERING_RECOGNIZER).score_pairs(embeddings, reference[None])[:, 0]


def _sum_embeddings(tracks: list[Track]) -> Array:
    return np.sum([track.total_quality * track.mean_features[0] for track in tracks], 0)


def _select_stable_tracks(tracks: list[Track]) -> list[Track]:
    """Drop the very short tracks, which are often errors, unless no other is left."""
    return [track for track in tracks if track.end - track.start >= MIN_STABLE_TRACK_S] or tracks
