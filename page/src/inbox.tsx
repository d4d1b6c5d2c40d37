/** Everything that waits for a person: gates, permissions, unknown outcomes and held budgets. */

import type { ComponentChildren } from "preact";
import { type Action, Control, json } from "./controls";
import { count, joined, moment, number, place, words } from "./format";
import { usePulse } from "./hooks";
import { Icon, Status } from "./icons";
import { Paged, statusOf, Value } from "./parts";
import { link } from "./route";
import type { Place, Questions } from "./types";

const TOPICS: Record<string, string> = { gate: "Approval", permission: "Permission", repeat: "Repeat an effect" };

const ANSWERS: Record<string, Action> = {
  approve: { label: "Approve", explanation: "The work goes on with exactly what is shown.", tone: "primary" },
  reject: { label: "Reject", explanation: "What is shown does not go ahead." },
  supply: { label: "Supply", explanation: "Your value goes on in place of what is shown.", input: json("Value") },
};

const RESOLUTIONS: Record<string, Action> = {
  completed: { label: "It happened", explanation: "The work counts as completed.", input: json("Its result") },
  retry: { label: "Run again", explanation: "If the effect did happen, this repeats it." },
  failed: { label: "Fail it", explanation: "The work counts as failed, and is not run again.", tone: "danger" },
};

export function Inbox({ canAct }: { canAct: boolean }) {
  return (
    <main class="sheet narrow">
      <h1>Inbox</h1>
      <Paged<Questions & { total: number }>
        question={{ route: "inbox", query: { limit: 20 } }}
        version={usePulse()}
        empty="Nothing waits for a person."
      >
        {(runs) =>
          runs.map((each) => (
            <section key={each.run.id} class="asking">
              <h2>
                <a href={link({ run: each.run.id })}>{each.run.id}</a>
                <span class="dim">
                  {joined(
                    each.run.graph !== each.run.id && each.run.graph,
                    each.run.owner,
                    count(each.total, "question"),
                  )}
                </span>
                <Status of={statusOf(each.run)} />
              </h2>
              <QuestionCards of={each} canAct={canAct} />
            </section>
          ))
        }
      </Paged>
    </main>
  );
}

export function QuestionCards({ of, canAct, at }: { of: Questions; canAct: boolean; at?: number }) {
  const run = of.run.id;
  const card = (
    id: string,
    topic: string,
    where: Place | string,
    body: ComponentChildren,
    buttons: ComponentChildren,
  ) => (
    <article key={id} class="question">
      <header>
        <span class="status tone-person">
          <Icon shape="person" />
          {topic}
        </span>
        {typeof where === "string" ? (
          <span class="name">{where}</span>
        ) : (
          <a class="name" href={link({ run, at, operator: where.operator ?? undefined, key: where.key ?? undefined })}>
            {place(where)}
          </a>
        )}
      </header>
      {body}
      {canAct && <footer>{buttons}</footer>}
    </article>
  );
  const gates = of.gates.map((gate) =>
    card(
      gate.id,
      TOPICS[gate.topic] ?? gate.topic,
      gate,
      <>
        {gate.prompt && <p class="prompt">{gate.prompt}</p>}
        {gate.subject !== null && (
          <Value of={gate.subject} whole={{ run, route: "gate", query: { gate: gate.id, at } }} />
        )}
        <p class="dim small">
          {joined(
            gate.approvers.length && `For ${gate.approvers.join(", ")}`,
            gate.deadline && `Until ${moment(gate.deadline)}`,
          )}
        </p>
      </>,
      Object.entries(ANSWERS)
        .filter(([decision]) => decision !== "supply" || gate.topic === "gate")
        .map(([decision, action]) => (
          <Control
            key={decision}
            run={run}
            subject={place(gate)}
            action={action}
            control={{ type: "answer_gate", gate: gate.id, decision }}
          />
        )),
    ),
  );
  const doubts = of.unknown_outcomes.map(({ operator, key, effects, error, position }) =>
    card(
      String(position),
      "Outcome unknown",
      { operator, key },
      <>
        <p class="prompt">Did this happen? {effects.join(", ")}</p>
        {error && <Value of={error.message} />}
      </>,
      Object.entries(RESOLUTIONS).map(([decision, action]) => (
        <Control
          key={decision}
          run={run}
          subject={place({ operator, key })}
          action={action}
          control={{ type: "resolve_outcome", operator, key, decision }}
        />
      )),
    ),
  );
  const budgets = of.held_budgets.map(({ scope, unit, spent, limit }) => {
    const [, level, name] = /^(operator|group) (.*)/s.exec(scope) ?? [];
    const input = {
      label: `New limit, above ${number(limit)}`,
      fields: (text: string) => `"budget": {"${unit}": ${Number(text)}}`,
    };
    return card(
      `${scope} ${unit}`,
      "Budget held",
      scope,
      <p class="prompt">
        {words(unit)}: {number(spent)} spent of {number(limit)}.
      </p>,
      <Control
        run={run}
        subject={scope}
        action={{ label: "Raise", explanation: "Work goes on under the new limit.", tone: "primary", input }}
        control={{ type: "set_budget", ...(level && { [level]: name }) }}
      />,
    );
  });
  return <>{[gates, doubts, budgets]}</>;
}
