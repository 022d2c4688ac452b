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

KERNEL(arg_reduce) {
    local Candidate shared[GROUP];
    Team team = my_team(n);
    Candidate best = {input_load(team.line, team.member), team.member};
    for (int i = team.member + n.team; i < n.length; i += n.team) {
        Candidate next = {input_load(team.line, i), i};
        best = better(best, next);
    }
    best = team_best(n, team, shared, best);
    if (team.stores && team.member == 0) finish(best.index, team.line, 0);
}
