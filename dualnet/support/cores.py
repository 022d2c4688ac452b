"""How many threads this process may use."""

from __future__ import annotations

import math
import os
from pathlib import Path


def system_text(path: str | Path) -> str:
    """What a file of the system says, or nothing where there is none."""
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def quota_cores(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The tightest CPU quota of this process's control group and its parents, in version 1 or 2."""
    limits = []
    for _, controllers, own in (line.split(":", 2) for line in (system_text(membership) or "0::/").splitlines()):
        group = Path(own.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:
                limits.append(system_text(cgroups / folder / "cpu.max").split())
            for mount in {"cpu", controllers} if "cpu" in controllers.split(",") else ():
                limits.append([system_text(cgroups / mount / folder / f"cpu.cfs_{x}_us") for x in ("quota", "period")])
    limits.append([system_text(cgroups / "cpu" / f"cpu.cfs_{field}_us") for field in ("quota", "period")])
    numbers = [limit for limit in limits if len(limit) == 2 and all(map(str.isdecimal, limit))]
    return min((int(quota) / int(period) for quota, period in numbers if int(period)), default=math.inf)


def default_threads() -> int:
    """One for each physical core that affinity and quota allow: a core's second hardware thread adds no FMA unit."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores = {system_text(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in allowed}
    count = len(cores) if len(allowed) > 4 else len(allowed)  # small virtual machines often misreport their siblings
    return max(1, int(min(count, quota_cores())))
