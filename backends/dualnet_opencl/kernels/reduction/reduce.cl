#include "team.cl"

#define BLOCK 64

INLINE real combine(real a, real b) { return COMBINATION; }
TEAM_FUNCTION(team_total, real, combine(a, b))

KERNEL(reduce) {
    local real shared[GROUP];
    Team team = my_team(n);
    real total = START;
    // Summing block by block keeps the error of a long line small.
    for (int first = team.first + team.member; first < team.end; first += BLOCK * n.team) {
        real block = START;
        int end = min(team.end, first + BLOCK * n.team);
#pragma unroll 4
        for (int i = first; i < end; i += n.team) block = combine(block, input_load(team.line, i));
        total = combine(total, block);
    }
    total = team_total(n, team, shared, total);
    if (team.stores && team.member == 0) finish((stored)(MEAN ? total / n.terms : total), team.line, team.part);
}
