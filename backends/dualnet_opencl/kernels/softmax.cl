#include "team.cl"

// A NaN may drop out of the maximum: it still spoils the sum, and with that its whole line.
TEAM_FUNCTION(team_max, real, fmax(a, b))
TEAM_FUNCTION(team_sum, real, a + b)

KERNEL(softmax) {
    local real maxima[GROUP], sums[GROUP];
    Team team = my_team(n);

    reals tops = (reals)(-INFINITY);
    EACH_VECTOR(i) {
        reals v = input_load(team.line, i);
        tops = fmax(tops, OR_PAST_THE_END(v, i, v.x));
    }
    real top = team_max(n, team, maxima, fmax(fmax(tops.x, tops.y), fmax(tops.z, tops.w)));

    reals total = 0;
    EACH_VECTOR(i) {
        reals powers = exp(input_load(team.line, i) - top);
        total += OR_PAST_THE_END(powers, i, 0);
    }
    real sum = team_sum(n, team, sums, SUM_OF_LANES(total));

    if (team.stores) EACH_VECTOR(i) finish(exp(input_load(team.line, i) - top) / sum, team.line, i);
}
