#include "team.cl"

// A NaN may drop out of the maximum: it still spoils the sum, and with that its whole line.
TEAM_FUNCTION(team_max, real, fmax(a, b))
TEAM_FUNCTION(team_sum, real, a + b)

// A part's summary is its maximum, and its sum of powers measured from that.
KERNEL(softmax) {
    local real maxima[GROUP], sums[GROUP];
    Team team = my_team(n);

    reals tops = (reals)(-INFINITY);
#if PHASE == MERGE
    EACH_PART(i) tops.x = fmax(tops.x, summaries_load(team.line, i, 0));
#else
    EACH_VECTOR(i) {
        reals v = input_load(team.line, i);
        tops = fmax(tops, OR_PAST_THE_END(v, i, v.x));
    }
#endif
    real top = team_max(n, team, maxima, fmax(fmax(tops.x, tops.y), fmax(tops.z, tops.w)));

    reals total = 0;
#if PHASE == MERGE
    EACH_PART(i) total.x += summaries_load(team.line, i, 1) * exp(summaries_load(team.line, i, 0) - top);
#else
    EACH_VECTOR(i) {
        // A part that is all masked adds nothing to its line.
        reals powers = exp(input_load(team.line, i) - (top == -INFINITY ? 0 : top));
        total += OR_PAST_THE_END(powers, i, 0);
    }
#endif
    real sum = team_sum(n, team, sums, SUM_OF_LANES(total));

#if PHASE == SUMMARISE
    STORE_SUMMARY(top, sum);
#else
    if (team.stores) EACH_VECTOR(i) finish(exp(input_load(team.line, i) - top) / sum, team.line, i);
#endif
}
