// A team of n.team work-items, n.spacing apart in their group, shares one line of a tensor.

typedef struct {
    int line;     // A team beyond the last line repeats that one, since all must reach the barriers,
    bool stores;  // but it stores nothing.
    int member;
} Team;

INLINE Team my_team(Sizes n) {
    int item = get_local_id(0), teams = GROUP / n.team;
    bool adjacent = n.spacing == 1;
    int line = get_group_id(0) * teams + (adjacent ? item / n.team : item % teams);
    Team team = {min(line, n.lines - 1), line < n.lines, adjacent ? item % n.team : item / teams};
    return team;
}

// Defines a function that gives every member the combination of all members' values, always in the same order.
#define TEAM_FUNCTION(name, type, combination)                             \
    INLINE type name(Sizes n, Team team, local type *shared, type value) { \
        int item = get_local_id(0);                                        \
        shared[item] = value;                                              \
        sync_group();                                                      \
        for (int half_team = n.team / 2; half_team > 0; half_team /= 2) {  \
            if (team.member < half_team) {                                 \
                type a = shared[item], b = shared[item + half_team * n.spacing]; \
                shared[item] = combination;                                \
            }                                                              \
            sync_group();                                                  \
        }                                                                  \
        return shared[item - team.member * n.spacing];                     \
    }

// For kernels that take four elements at a time.
#define EACH_VECTOR(i) for (int i = 4 * team.member; i < n.length; i += 4 * n.team)
#define SUM_OF_LANES(v) ((v.x + v.y) + (v.z + v.w))
#define OR_PAST_THE_END(v, i, other) \
    (reals)(v.x, i + 1 < n.length ? v.y : other, i + 2 < n.length ? v.z : other, i + 3 < n.length ? v.w : other)
