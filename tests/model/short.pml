/* How ranks agree that a call is short, and hand its values over (src/kernels/short).
 * scripts/check_model.sh runs this through Spin.
 *
 * Three ranks make three calls. In each, a rank offers or makes an ordinary call, as it likes, and
 * its token goes to the next rank alone, or in the second call to none. An ordinary call is a
 * barrier here; mega.pml has its steps. */

#define RANKS 3
#define CALLS 3
#define FLAKY 2 /* The rank that may stop, and with which a deadline may pass at any moment. */

#define NEXT ((rank + 1) % RANKS)
#define LAST ((rank + 2) % RANKS)
#define EPOCH (call[rank] + 1)

bool faults;
bool one_offer_set, one_value_set, ignores_flags; /* Deliberate breaks. */

bool no_hang = true, fresh_values = true, one_decision = true;
#define CHECK(property, holds) property = (holds); assert(property)

/* Memory that peers write. Offers and flags are by owner, source and the epoch's parity. */
byte offers[2 * RANKS * RANKS], flags[2 * RANKS * RANKS];
byte tokens[2 * RANKS], results[2 * RANKS]; /* By owner and set. 0 has not come. */
#define AT(owner, source, parity) (2 * (RANKS * (owner) + (source)) + (parity))
#define OFFER(owner, source) offers[AT(owner, source, (one_offer_set -> 0 : EPOCH % 2))]
#define FLAG(owner, source) flags[AT(owner, source, EPOCH % 2)]
#define SET(owner) (2 * (owner) + set)

byte call[RANKS];
bool failed[RANKS]; /* Peers read this as the failure notice. */
bool stopped;
byte decisions[CALLS];
#define SHORT 1
#define ORDINARY 2

inline await(has_come, peer) {
  if
  :: failed[rank] || (has_come)
  :: failed[peer] || (faults && (rank == FLAKY || peer == FLAKY)) -> failed[rank] = true
  fi
}

#define HAS_ANSWERED(peer) \
  (OFFER(rank, peer) == EPOCH || (!ignores_flags && FLAG(rank, peer) == EPOCH))

inline decide(decision) {
  CHECK(one_decision, decisions[call[rank]] == 0 || decisions[call[rank]] == decision);
  decisions[call[rank]] = decision
}

proctype Rank(byte rank) provided (!stopped || _pid != 1 + FLAKY) {
  bit set;
  bool is_short;
  do
  :: call[rank] < CALLS && !failed[rank] ->
    if
    :: is_short = false
    :: OFFER(NEXT, rank) = EPOCH;
      OFFER(LAST, rank) = EPOCH;
      d_step { tokens[2 * rank + 1 - set] = 0; results[2 * rank + 1 - set] = 0 };
      atomic { await(HAS_ANSWERED(NEXT), NEXT); is_short = OFFER(rank, NEXT) == EPOCH };
      atomic {
        await(HAS_ANSWERED(LAST), LAST);
        is_short = is_short && OFFER(rank, LAST) == EPOCH && !failed[rank]
      }
    fi;
    if
    :: d_step { is_short && call[rank] == 1 -> decide(SHORT); set = (one_value_set -> set : 1 - set) }
    :: is_short && call[rank] != 1 ->
      d_step { decide(SHORT); tokens[SET(NEXT)] = EPOCH };
      atomic {
        await(tokens[SET(rank)] != 0, LAST);
        CHECK(fresh_values, failed[rank] || tokens[SET(rank)] == EPOCH);
        if
        :: !failed[rank] -> results[SET(LAST)] = EPOCH
        :: else
        fi
      };
      atomic {
        await(results[SET(rank)] != 0, NEXT);
        CHECK(fresh_values, failed[rank] || results[SET(rank)] == EPOCH);
        set = (one_value_set -> set : 1 - set)
      }
    :: !is_short && !failed[rank] ->
      d_step { decide(ORDINARY); FLAG(NEXT, rank) = EPOCH; FLAG(LAST, rank) = EPOCH };
      atomic { await(FLAG(rank, NEXT) == EPOCH, NEXT); await(FLAG(rank, LAST) == EPOCH, LAST) }
    :: else
    fi;
    d_step { call[rank]++; is_short = false }
  od
}

#define HAS_ENDED(rank) (failed[rank] || call[rank] == CALLS)

init {
  atomic {
    c_code {
      now.faults = getenv("faults") != 0;
      now.one_offer_set = getenv("one_offer_set") != 0;
      now.one_value_set = getenv("one_value_set") != 0;
      now.ignores_flags = getenv("ignores_flags") != 0;
    };
    run Rank(0);
    run Rank(1);
    run Rank(2)
  }
  do
  :: faults && !stopped -> stopped = true
  :: timeout ->
    CHECK(no_hang, HAS_ENDED(0) && HAS_ENDED(1) && (stopped || HAS_ENDED(FLAKY)));
    break
  od
}
