"""The metric names of each protocol. Planning imports this module, so it has no slow imports."""

from detectors.base.errors import InputError, format_suggestion

SIZES = ("all", "small", "medium", "large")


def make_metric_name(metric: str, size: str) -> str:
    """Return the name of `metric` for objects of `size`, such as `AP_small`."""
    return metric if size == "all" else f"{metric}_{size}"


_COCO_AP = ("AP", "AP50", "AP75", "AP_small", "AP_medium", "AP_large")
_COCO_AR = ("AR1", "AR10", "AR100", "AR_small", "AR_medium", "AR_large")

# The primary metric is first.
METRICS: dict[str, tuple[str, ...]] = {
    "voc07": ("mAP",),
    "voc12": ("mAP",),
    "coco": _COCO_AP + _COCO_AR,
    "uavdt": ("AP",),
    "visdrone": (*_COCO_AP[:3], "AR1", "AR10", "AR100", "AR500"),
}
# The metrics that match records can recompute. Only these get a confidence interval.
RESAMPLED_METRICS = {**METRICS, "coco": _COCO_AP, "visdrone": _COCO_AP[:3]}

ERROR_KINDS = ("C75", "C50", "Loc", "Sim", "Oth", "BG", "FN")
ERROR_METRICS = tuple(make_metric_name(kind, size) for size in SIZES for kind in ERROR_KINDS)


def list_reported_protocols(protocol: str) -> tuple[str, ...]:
    """Return the protocols reported for `protocol`.

    VOC adds COCO, whose metric names are distinct.
    """
    return (protocol, "coco") if protocol.startswith("voc") else (protocol,)


def check_protocol(protocol: str) -> None:
    """Raise InputError if `protocol` is unknown."""
    if protocol not in METRICS:
        raise InputError(f"unknown protocol '{protocol}'; {format_suggestion(protocol, METRICS)}")
