#include "team.cl"

#define LENGTH_OF(part) min(n.part_length, n.length - (part) * n.part_length)

TEAM_FUNCTION(team_sum, real, a + b)

// The squares are taken about the mean, in a pass of their own: the mean of plain squares would cancel.
// A part's summary is its mean, and its sum of squares about that.
KERNEL(normalize_lines) {
    local real sums[GROUP], squares[GROUP];
    Team team = my_team(n);

    reals total = 0;
#if PHASE == MERGE
    EACH_PART(i) total.x += summaries_load(team.line, i, 0) * LENGTH_OF(i);
#else
    if (n.centred) EACH_VECTOR(i) total += input_load(team.line, i);
#endif
    real mean = team_sum(n, team, sums, SUM_OF_LANES(total)) / (PHASE == MERGE ? n.length : team.end - team.first);

    total = 0;
#if PHASE == MERGE
    EACH_PART(i) {
        real shift = summaries_load(team.line, i, 0) - mean;
        total.x += summaries_load(team.line, i, 1) + shift * shift * LENGTH_OF(i);
    }
#else
    EACH_VECTOR(i) {
        reals deviation = input_load(team.line, i) - mean;
        deviation = OR_PAST_THE_END(deviation, i, 0);
        total += deviation * deviation;
    }
#endif
    real spread = team_sum(n, team, squares, SUM_OF_LANES(total));

#if PHASE == SUMMARISE
    STORE_SUMMARY(mean, spread);
#else
    real scale = 1 / sqrt(spread / n.length + n.epsilon + n.epsilon_rest);
    if (team.stores) EACH_VECTOR(i) finish((input_load(team.line, i) - mean) * scale, team.line, i);
#endif
}
