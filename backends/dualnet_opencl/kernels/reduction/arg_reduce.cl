#include "team.cl"

typedef struct {
    real value;
    int index;
} Candidate;

// NaN beats any number, and of equals the first wins.
INLINE Candidate better(Candidate a, Candidate b) {
    bool a_is_nan = a.value != a.value, b_is_nan = b.value != b.value;
    bool tied = a.value == b.value || (a_is_nan && b_is_nan);
    if (tied ? a.index < b.index : a_is_nan || a.value BEYOND b.value) return a;
    return b;
}
TEAM_FUNCTION(team_best, Candidate, better(a, b))

// A line in parts takes two launches. The second one's line holds the parts' best values, and `places` their indices.
INLINE Candidate candidate(PARAMETERS, int line, int i) {
#if PHASE == MERGE
    Candidate found = {input_load(line, i), places_load(line, i)};
#else
    Candidate found = {input_load(line, i), i};
#endif
    return found;
}

KERNEL(arg_reduce) {
    local Candidate shared[GROUP];
    Team team = my_team(n);
    Candidate best = candidate(ARGUMENTS, team.line, min(team.first + team.member, team.end - 1));
    for (int i = team.first + team.member + n.team; i < team.end; i += n.team)
        best = better(best, candidate(ARGUMENTS, team.line, i));
    best = team_best(n, team, shared, best);
    if (!team.stores || team.member > 0) return;
#if PHASE == SUMMARISE
    bests_store(best.value, team.line, team.part);
    places_store(best.index, team.line, team.part);
#else
    finish(best.index, team.line, 0);
#endif
}
