#include "team.cl"

TEAM_FUNCTION(team_sum, real, a + b)

// The variance is taken about the mean, in a pass of its own: the mean of squares would cancel.
KERNEL(normalize_lines) {
    local real sums[GROUP], squares[GROUP];
    Team team = my_team(n);

    reals total = 0;
    if (n.centred) EACH_VECTOR(i) total += input_load(team.line, i);
    real mean = team_sum(n, team, sums, SUM_OF_LANES(total)) / n.length;

    total = 0;
    EACH_VECTOR(i) {
        reals deviation = input_load(team.line, i) - mean;
        deviation = OR_PAST_THE_END(deviation, i, 0);
        total += deviation * deviation;
    }
    real variance = team_sum(n, team, squares, SUM_OF_LANES(total)) / n.length;
    real scale = 1 / sqrt(variance + n.epsilon + n.epsilon_rest);

    if (team.stores) EACH_VECTOR(i) finish((input_load(team.line, i) - mean) * scale, team.line, i);
}
