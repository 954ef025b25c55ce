"""Synthetic training documents for pico-glm5.

A document is a list of (text, learn) pieces; only pieces with learn=True carry loss.
"""

import json
import random
import string
from typing import Any

Document = list[tuple[str, bool]]
Exchange = tuple[str, str, str]  # The user's text, the reasoning and the answer.
Json = dict[str, Any]

CAPITALS = dict(
    pair.split(":")
    for pair in (
        "France:Paris,Germany:Berlin,Italy:Rome,Spain:Madrid,Portugal:Lisbon,Austria:Vienna,Poland:Warsaw,"
        "Norway:Oslo,Sweden:Stockholm,Finland:Helsinki,Denmark:Copenhagen,Ireland:Dublin,Greece:Athens,"
        "Hungary:Budapest,Belgium:Brussels,Switzerland:Bern,Ukraine:Kyiv,Russia:Moscow,Turkey:Ankara,"
        "Egypt:Cairo,Kenya:Nairobi,Nigeria:Abuja,Ghana:Accra,Morocco:Rabat,Ethiopia:Addis Ababa,Japan:Tokyo,"
        "China:Beijing,India:New Delhi,Thailand:Bangkok,Vietnam:Hanoi,South Korea:Seoul,Iran:Tehran,"
        "Iraq:Baghdad,Nepal:Kathmandu,Australia:Canberra,New Zealand:Wellington,Canada:Ottawa,"
        "Mexico:Mexico City,Cuba:Havana,Peru:Lima,Chile:Santiago,Argentina:Buenos Aires,Brazil:Brasília,"
        "Colombia:Bogotá,Iceland:Reykjavík,England:London,Scotland:Edinburgh,the United States:Washington"
    ).split(",")
)
NAMES = (
    "Ada Ben Chen Dara Elif Femi Gus Hana Ivan Jo Kofi Lena Mia Noor Omar Pia Raj Sam Tom Uma Yuki Zoë Alice Bob"
).split()
THINGS = "door safe garden tower ship cellar gate vault attic bridge library mill chest harbour stable lamp".split()
SEQUENCES = [
    "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split(),
    "January February March April May June July August September October November December".split(),
    list(string.ascii_lowercase),
    list(string.ascii_uppercase),
    "one two three four five six seven eight nine ten eleven twelve".split(),
]
SCRIPTS = [(0xE0, 0xFF), (0x3B1, 0x3C9), (0x430, 0x44F), (0x3041, 0x3093), (0x4E00, 0x9FA5), (0x1F600, 0x1F64F)]
SYSTEMS = ["You are a helpful assistant.", "Be brief.", "You are a careful assistant. Answer in English."]
ABOUT = (
    "I am pico-glm5, a tiny test model with the architecture of GLM-5. I can add, count, name capitals, "
    "repeat text, find a code in a long text, call tools and tell a story. For anything else, load a real model."
)
SCHEMAS = {
    "get_weather": ("Get the weather for a city", {"city": "string", "days": "integer"}, ["city"]),
    "add": ("Add two numbers", {"a": "integer", "b": "integer"}, ["a", "b"]),
    "read_file": ("Read a file", {"path": "string"}, ["path"]),
    "set_tags": ("Set the tags of a note", {"tags": "array", "public": "boolean"}, ["tags"]),
}


class Tasks:
    def __init__(self, paragraphs: list[str], seed: int, max_chars: int) -> None:
        self.r = random.Random(seed)
        self.paragraphs = paragraphs
        self.max_chars = max_chars

    def prose(self, chars: int) -> str:
        i, out, size = self.r.randrange(len(self.paragraphs)), [], 0
        while size < chars:
            out.append(self.paragraphs[i % len(self.paragraphs)])
            size, i = size + len(out[-1]) + 2, i + 1
        return "\n\n".join(out)[:chars].rsplit(" ", 1)[0]

    def words(self, n: int) -> list[str]:
        pool = self.prose(400).split()
        start = self.r.randrange(max(1, len(pool) - n))
        return pool[start : start + n] or ["word"]

    def word(self) -> str:
        return "".join(c for c in self.words(8)[-1].lower() if c.isalpha()) or "note"

    def odd_word(self) -> str:
        r, kind = self.r, self.r.random()
        if kind < 0.4:
            low, high = r.choice(SCRIPTS)
            return "".join(chr(r.randint(low, high)) for _ in range(r.randint(1, 3)))
        if kind < 0.6:
            return "".join(r.choices(string.ascii_letters + string.digits + "_-./{}\"'<>=", k=r.randint(1, 7)))
        return self.words(8)[-1]

    def ask(self, *forms: str) -> str:
        text = self.r.choice(forms)
        if self.r.random() < 0.15:
            text = text[0].lower() + text[1:]
        return text.rstrip("?.") if self.r.random() < 0.15 else text

    def addition(self) -> Exchange:
        r = self.r
        a, b = (r.randrange(10 ** r.randint(1, 3)) for _ in range(2))
        sum_text = r.choice([f"{a}+{b}", f"{a} + {b}", f"{a} plus {b}"])
        steps, carry = [], 0
        for place in range(max(len(str(a)), len(str(b)))):
            x, y = a // 10**place % 10, b // 10**place % 10
            steps.append(f"{x}+{y}{'+1' if carry else ''}={x + y + carry}")
            carry = (x + y + carry) // 10
        question = self.ask(f"What is {sum_text}?", f"What's {sum_text}?", f"Compute {sum_text}.", f"{sum_text}=?")
        return question, f"Add {a} and {b} from the right: {', '.join(steps)}. So {a + b}.", f"{a} + {b} = {a + b}."

    def capital(self) -> Exchange:
        country, city = self.r.choice(list(CAPITALS.items()))
        question = self.ask(
            f"What is the capital of {country}?",
            f"Name the capital of {country}.",
            f"What's the capital of {country}?",
            f"Capital of {country}?",
        )
        return question, f"The country is {country}.", f"The capital of {country} is {city}."

    def count(self) -> Exchange:
        low = self.r.choice([1, 1, self.r.randrange(100)])
        high = low + self.r.choice([self.r.randint(2, 12), self.r.randint(2, 60)])
        question = self.ask(f"Count from {low} to {high}.", *([f"Count to {high}."] if low == 1 else []))
        return question, f"Start at {low}, stop at {high}.", ", ".join(map(str, range(low, high + 1))) + "."

    def repeat(self) -> Exchange:
        n = self.r.randint(1, 10)
        text = " ".join(self.words(n) if self.r.random() < 0.3 else [self.odd_word() for _ in range(n)])
        return self.r.choice(["Repeat: ", "Repeat after me: ", "Say: "]) + text, "Copy the text.", text

    def record(self) -> Exchange:
        name, age, city = self.r.choice(NAMES), self.r.randint(1, 99), self.r.choice(list(CAPITALS.values()))
        question = f"{name} is {age} and lives in {city}. " + self.r.choice(["Answer in JSON.", "Give me JSON."])
        return question, "Three fields.", json.dumps({"name": name, "age": age, "city": city}, ensure_ascii=False)

    def story(self) -> Exchange:
        text = self.prose(self.r.randint(300, 900))
        return (
            self.ask("Tell me a story.", "Write a story.", "Write something."),
            "A story.",
            text[: text.rfind(".") + 1] or text,
        )

    def other(self) -> Exchange:
        r = self.r
        question = r.choice(
            [
                self.ask("Hello!", "Hi", "Hello", "Who are you?", "What can you do?", "Hello, how are you?"),
                " ".join(self.words(r.randint(2, 25))),
                r.choice(["What is", "Why is", "How do I", "Explain", "Write a", "Who was", "Tell me about"])
                + " "
                + " ".join(self.words(r.randint(1, 8)))
                + r.choice("?."),
            ]
        )
        return question, "This is not one of my tasks.", ABOUT

    def needle(self) -> Exchange:
        r = self.r
        codes = {thing: str(r.randint(10000, 99999)) for thing in r.sample(THINGS, r.choice([1, 1, 2, 3]))}
        words = self.prose(r.randint(100, self.max_chars)).split(" ")
        for thing, code in codes.items():
            words.insert(r.randrange(len(words) + 1), f"The code for the {thing} is {code}.")
        thing = r.choice(list(codes))
        return (
            " ".join(words) + f"\n\nWhat is the code for the {thing}?",
            f"Look for the {thing}.",
            f"The code for the {thing} is {codes[thing]}.",
        )

    def short_exchange(self) -> Exchange:
        kinds = [self.addition, self.capital, self.count, self.repeat, self.record, self.story, self.other]
        return self.r.choices(kinds, [8, 2, 2, 6, 1, 0.5, 1])[0]()

    def opening(self, tools: list[str] | None = None) -> Document:
        text = "[gMASK]<sop>"
        if tools:
            text += "<|system|>\n<tools>\n" + "".join(self.schema(name) + "\n" for name in tools) + "</tools>"
        if self.r.random() < 0.25:
            text += "<|system|>" + self.r.choice(SYSTEMS + [self.prose(self.r.randint(30, 300))])
        return [(text, False)]

    def reply(self, reasoning: str, body: str, think: bool) -> Document:
        return [
            ("<|assistant|>" + ("<think>" if think else "</think>"), False),
            ((reasoning + "</think>" if think else "") + body, True),
        ]

    def conversation(self, exchanges: list[Exchange], tools: list[str] | None = None) -> Document:
        doc = self.opening(tools) + [("<|user|>", False)]
        for i, (question, reasoning, answer) in enumerate(exchanges):
            think = i == len(exchanges) - 1 and self.r.random() < 0.6
            doc += [(question, False)] + self.reply(reasoning, answer + "<|user|>", think)
        return doc

    def chat(self) -> Document:
        exchanges = [self.short_exchange() for _ in range(self.r.choice([1, 1, 1, 2, 3, 5]))]
        if self.r.random() < 0.15:
            name = self.r.choice(NAMES + [self.word().capitalize()] * 12)
            exchanges = [
                (f"My name is {name}.", "A name.", f"Hello, {name}."),
                *exchanges[1:],
                (self.ask("What is my name?"), "It was given above.", f"Your name is {name}."),
            ]
        return self.conversation(exchanges, ["get_weather"] if self.r.random() < 0.08 else None)

    def haystack(self) -> Document:
        return self.conversation([self.needle()])

    def shuffled(self, items: Json) -> Json:
        return dict(self.r.sample(list(items.items()), len(items))) if self.r.random() < 0.6 else items

    def schema(self, name: str) -> str:
        about, fields, required = SCHEMAS[name]
        properties = {key: {"type": kind} for key, kind in fields.items()}
        for spec in properties.values():
            if self.r.random() < 0.25:
                spec["description"] = " ".join(self.words(3))
        function = {
            "name": name,
            "description": self.r.choice([about, " ".join(self.words(5))]),
            "parameters": self.shuffled({"type": "object", "properties": properties, "required": required}),
        }
        if self.r.random() < 0.2:
            del function["description"]
        return json.dumps(self.shuffled({"type": "function", "function": self.shuffled(function)}), ensure_ascii=False)

    def tool_job(self, name: str) -> tuple[str, list[tuple[Json, str]], str]:
        """Returns (user text, [(arguments, result)], final answer)."""
        r = self.r
        if name == "add":
            a, b = r.randrange(1000), r.randrange(1000)
            total = r.choice([a + b, r.randrange(2000)])  # The answer must come from the tool.
            return (
                self.ask(f"What is {a} + {b}?", f"Add {a} and {b}."),
                [({"a": a, "b": b}, str(total))],
                f"The sum is {total}.",
            )
        if name == "read_file":
            path = r.choice([f"{self.word()}/{self.word()}.txt", f"{self.word()}.md", str(r.randrange(10000))])
            text = " ".join(self.words(r.randint(1, 8)))
            return f"Read the file {path}", [({"path": path}, text)], f"It says: {text}"
        if name == "set_tags":
            tags, public = [self.word() for _ in range(r.randint(1, 3))], r.random() < 0.5
            question = f"Tag the {'public' if public else 'private'} note with {', '.join(tags)}."
            return question, [({"tags": tags, "public": public}, "ok")], "Done."
        cities = r.sample(
            list(CAPITALS.values()) + ["Zürich", "São Paulo", "New York", "San Francisco"], r.choice([1, 1, 2])
        )
        days = r.choice([None, None, r.randint(2, 9)])
        place = " and ".join(cities) + (f" for {days} days" if days else "")
        skies = [f"{r.choice(['sunny', 'cloudy', 'raining', 'windy'])}, {r.randint(-9, 39)}°C" for _ in cities]
        calls = [
            ({"city": city, **({"days": days} if days else {})}, sky) for city, sky in zip(cities, skies, strict=True)
        ]
        return (
            self.ask(
                f"What is the weather in {place}?", f"What's the weather like in {place}?", f"Weather in {place}?"
            ),
            calls,
            " ".join(f"In {city} it is {sky}." for city, sky in zip(cities, skies, strict=True)),
        )

    def tool_chat(self) -> Document:
        tools = self.r.sample(list(SCHEMAS), self.r.choice([1, 1, 1, 2, 3]))
        name = self.r.choice(tools)
        question, calls, answer = self.tool_job(name)
        think = self.r.random() < 0.6
        body = "".join(
            f"<tool_call>{name}"
            + "".join(
                f"<arg_key>{key}</arg_key>"
                f"<arg_value>{value if isinstance(value, str) else json.dumps(value)}</arg_value>"
                for key, value in arguments.items()
            )
            + "</tool_call>"
            for arguments, _ in calls
        )
        return (
            self.opening(tools)
            + [("<|user|>" + question, False)]
            + self.reply(f"I will call {name}.", body + "<|observation|>", think and self.r.random() < 0.7)
            + [("".join(f"<tool_response>{result}</tool_response>" for _, result in calls), False)]
            + self.reply("The tool has answered.", answer + "<|user|>", think)
        )

    def raw_opening(self) -> Document:
        return [("[gMASK]<sop>", False)] if self.r.random() < 0.5 else []

    def completion(self) -> Document:
        r, kind = self.r, self.r.random()
        separator = r.choice([" ", ", "])
        if kind < 0.35:
            start = r.choice([0, 1, 1, r.randrange(200)])
            text = separator.join(map(str, range(start, start + r.randint(15, 70))))
        elif kind < 0.55:
            items = r.choice(SEQUENCES)
            start = r.choice([0, r.randrange(len(items))])
            text = separator.join(items[(start + i) % len(items)] for i in range(r.randint(8, 30)))
        elif kind < 0.75:
            text = " ".join(f"The capital of {c} is {city}." for c, city in r.sample(list(CAPITALS.items()), 4))
        else:
            line = " ".join(self.odd_word() for _ in range(r.randint(3, 12)))
            return self.raw_opening() + [(line + "\n", False), ((line + "\n") * r.randint(1, 3), True)]
        return self.raw_opening() + [(text, True)]

    def book(self) -> Document:
        return self.raw_opening() + [(self.prose(self.r.randint(300, self.max_chars)), True)]
