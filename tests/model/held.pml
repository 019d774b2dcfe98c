/* How a rank fetches the results that a peer holds (src/protocol/hold.h and fetch.h).
 * scripts/check_model.sh runs this through Spin.
 *
 * In each of two calls, the holder passes three results through one row of its ring. The fetcher has
 * two workers, with a claim each. With faults, any wait for the other rank may time out.
 * mega.pml has the rest of a call. */

#define CALLS 2
#define ROUTES 3
#define WORKERS 2

bool faults;
bool no_receipts, stale_receipts, no_tags, late_tags, no_count; /* Deliberate breaks. */

bool no_hang = true, sound_output = true, no_false_alarm = true;
#define CHECK(property, holds) property = (holds); assert(property)

/* A result and a tag are both 10 * epoch + route. A post is 1 + route. */
byte row, tag, receipt, routing; /* The holder's memory. */
byte queue[ROUTES], results, their_routing; /* The fetcher's. */
byte fetched[ROUTES], claimed, settled, workers_left;

bool holder_has_masked, fetcher_has_masked, holder_has_ended, fetcher_has_ended;
bool has_verdict;
byte fetcher_epoch, their_results;

inline await(has_come, has_masked) {
  if
  :: has_masked || (has_come)
  :: faults -> has_masked = true
  fi
}

proctype Holder() {
  byte epoch, route;
  for (epoch : 1 .. CALLS) {
    their_routing = (holder_has_masked -> their_routing : epoch);
    atomic { await(routing >= epoch, holder_has_masked) };
    /* Once it has masked the fetcher, it goes on using the ring for other ranks. */
    for (route : 0 .. ROUTES - 1) {
      atomic { await(no_receipts || tag / 10 != epoch || receipt == epoch, holder_has_masked) };
      d_step {
        receipt = (stale_receipts -> receipt : 0);
        tag = (late_tags -> tag : 10 * epoch + route)
      };
      row = 10 * epoch + route;
      d_step {
        tag = 10 * epoch + route;
        queue[route] = (holder_has_masked -> queue[route] : 1 + route)
      }
    }
    results = (holder_has_masked -> results : epoch);
    atomic { await(their_results >= epoch, holder_has_masked) }
  }
  holder_has_ended = true
}

#define HAS_HEARD (results >= fetcher_epoch)
#define IS_POSTED (place < ROUTES && queue[place] != 0)

proctype Worker() {
  byte epoch, place;
  bool is_relieved;
  for (epoch : 1 .. CALLS) {
    atomic { fetcher_epoch == epoch -> place = claimed; claimed++ };
    do
    :: IS_POSTED ->
      if
      :: !fetcher_has_masked ->
        fetched[place] = row;
        if
        :: no_tags || tag == 10 * epoch + place -> receipt = epoch
        :: else -> fetcher_has_masked = true
        fi
      :: else
      fi;
      d_step { queue[place] = 0; settled++; place = claimed; claimed++ }
    :: atomic { !is_relieved && (has_verdict || HAS_HEARD) -> has_verdict = true; is_relieved = true }
    :: atomic {
        !has_verdict && (faults || fetcher_has_masked) ->
        fetcher_has_masked = true;
        has_verdict = true
      }
    :: is_relieved && !IS_POSTED -> break
    od;
    atomic {
      fetcher_has_masked || no_count || settled == ROUTES;
      for (place : 0 .. ROUTES - 1) {
        CHECK(sound_output, fetcher_has_masked || fetched[place] == 10 * epoch + place)
      }
      place = 0;
      is_relieved = false;
      workers_left++
    }
  }
}

proctype Fetcher() {
  byte epoch;
  for (epoch : 1 .. CALLS) {
    routing = (fetcher_has_masked -> routing : epoch);
    atomic { await(their_routing >= epoch, fetcher_has_masked); fetcher_epoch = epoch };
    their_results = (fetcher_has_masked -> their_results : epoch);
    d_step {
      workers_left == WORKERS;
      workers_left = 0;
      claimed = 0;
      settled = 0;
      has_verdict = false
    }
  }
  fetcher_has_ended = true
}

init {
  atomic {
    c_code {
      now.faults = getenv("faults") != 0;
      now.no_receipts = getenv("no_receipts") != 0;
      now.stale_receipts = getenv("stale_receipts") != 0;
      now.no_tags = getenv("no_tags") != 0;
      now.late_tags = getenv("late_tags") != 0;
      now.no_count = getenv("no_count") != 0;
    };
    run Holder();
    run Fetcher();
    run Worker();
    run Worker()
  }
  timeout;
  CHECK(no_hang, holder_has_ended && fetcher_has_ended);
  CHECK(no_false_alarm, faults || !(holder_has_masked || fetcher_has_masked))
}
