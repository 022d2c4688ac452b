// A team of n.team work-items, n.spacing apart in their group, shares one part of one line of a tensor.
// A line has several parts only where whole lines are too few to fill the device.

typedef struct {
    int line;     // A team beyond the last line repeats that one, since all must reach the barriers,
    bool stores;  // but it stores nothing.
    int member, part, first, end;
} Team;

INLINE Team my_team(Sizes n) {
    int item = get_local_id(0), teams = GROUP / n.team, group = get_group_id(0), part = peel(&group, n.parts);
    bool adjacent = n.spacing == 1;
    int line = group * teams + (adjacent ? item / n.team : item % teams);
    int member = adjacent ? item % n.team : item / teams;
    int first = part * n.part_length, end = first + min(n.part_length, n.length - first);
    Team team = {min(line, n.lines - 1), line < n.lines, member, part, first, end};
    return team;
}

// Defines a function that gives every member the combination of all members' values, always in the same order.
#define TEAM_FUNCTION(name, type, combination)                                   \
    INLINE type name(Sizes n, Team team, local type *shared, type value) {       \
        int item = get_local_id(0);                                              \
        shared[item] = value;                                                    \
        sync_group();                                                            \
        for (int half_team = n.team / 2; half_team > 0; half_team /= 2) {        \
            if (team.member < half_team) {                                       \
                type a = shared[item], b = shared[item + half_team * n.spacing]; \
                shared[item] = combination;                                      \
            }                                                                    \
            sync_group();                                                        \
        }                                                                        \
        return shared[item - team.member * n.spacing];                           \
    }

// For kernels that take four elements at a time. Those that cannot take a line WHOLE are launched twice: first to
// store a summary of each part, and then to merge the summaries and finish each part.
#define EACH_VECTOR(i) for (int i = team.first + 4 * team.member; i < team.end; i += 4 * n.team)
#define EACH_PART(i) for (int i = team.member; i < n.parts.size; i += n.team)
#define SUM_OF_LANES(v) ((v.x + v.y) + (v.z + v.w))
#define OR_PAST_THE_END(v, i, other) \
    (reals)(v.x, i + 1 < n.length ? v.y : other, i + 2 < n.length ? v.z : other, i + 3 < n.length ? v.w : other)
#define STORE_SUMMARY(a, b)               \
    if (team.stores && team.member == 0) \
        summaries_store(a, team.line, team.part, 0), summaries_store(b, team.line, team.part, 1)
#define WHOLE 0
#define SUMMARISE 1
#define MERGE 2
