"""Splits a formula's text into terms, with formulaic's parser. Nothing is evaluated."""

import ast
import keyword
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from formulaic import SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.algos import tokenize
from formulaic.parser.types import ASTNode, Factor, Token

from .._errors import SpecificationError
from .language import column_nodes

MAX_LENGTH, MAX_TERMS = 20_000, 5_000

# Text, a name in backticks, or a bare name, which may have dots as in R.
_NAME = re.compile(
    r"""'[^']*'|"[^"]*"|`(?P<quoted>[^`]*)`|(?<![\w.])(?P<bare>[^\W\d]\w*(\.\w+)*)(?![\w.(])"""
)
# Text, or an alias, which formulaic's errors put in backticks.
_ALIAS = re.compile(r"""'[^']*'|"[^"]*"|`?\b(?P<alias>_\d+_)\b`?""")
# lme4's (1 | centre/ward) and (1 | centre:ward), and nlme's ~ 1 | centre/ward.
_COLUMN = r"`[^`]+`|[^\W\d][\w.]*"
_NESTED = re.compile(
    rf"(?:(?<![\w.])\(|^\s*~?)(?P<effects>(?:[^|~()]|\([^|~()]*\))*)\|\s*"
    rf"(?P<columns>(?:{_COLUMN})(?:\s*[/:]\s*(?:{_COLUMN}))+)\s*(?:\)|$)"
)


class Aliases:
    """Stands in for the names that formulaic or Python would garble, such as `CD4+` or µg."""

    def __init__(self) -> None:
        self._aliases: dict[tuple[str, bool], str] = {}
        self._names: dict[str, str] = {}
        self._quoted: set[str] = set()  # the aliases of names that were written in backticks

    def _alias(self, name: str, is_quoted: bool) -> str:
        if not is_quoted and name.isascii() and _is_bare(name) and not name.startswith("_"):
            return name
        alias = self._aliases.setdefault((name, is_quoted), f"_{len(self._aliases)}_")
        self._names[alias] = name
        if is_quoted:
            self._quoted.add(alias)
        return f" {alias} "

    def hide(self, text: str) -> str:
        """Replace the awkward names in `text`."""

        def alias(match: re.Match[str]) -> str:
            name = match["quoted"] or match["bare"]
            if not name or keyword.iskeyword(match[0]):
                return match[0]
            return self._alias(name, bool(match["quoted"]) and _is_bare(name))

        code = _NAME.sub(alias, text)
        # A call's label keeps needless backticks, but outside a call `age` and age are one term.
        for token in reversed(list(tokenize(code))):
            if token.kind is Token.Kind.NAME and token.token in self._quoted:
                start = code.index(token.token, token.source_start)
                bare = self._alias(self._names[token.token], False)
                code = code[:start] + bare + code[start + len(token.token) :]
        return code

    def written(self, code: str, normalise: bool = False) -> str:
        """Put the names back into `code`."""

        def spell(match: re.Match[str]) -> str:
            if match["alias"] not in self._names:
                return match[0]
            name = self._names[match["alias"]]
            name = unicodedata.normalize("NFKC", name) if normalise else name
            return name if _is_bare(name) and match["alias"] not in self._quoted else f"`{name}`"

        return _ALIAS.sub(spell, code)

    def label(self, code: str) -> str:
        """Name a factor as the rows of results do."""
        if code not in self._names:
            return self.written(code, normalise=True)
        name = self._names[code]
        return name if name.isidentifier() else unicodedata.normalize("NFKC", name)

    def tree(self, factor: Factor) -> ast.expr:
        """Return a factor's syntax tree, which is yet to be checked."""
        if factor.eval_method is Factor.EvalMethod.LOOKUP:
            return ast.Name(self._names.get(factor.expr, factor.expr))
        try:
            tree = ast.parse(factor.expr, mode="eval").body
        except SyntaxError, RecursionError, ValueError:
            raise SpecificationError(
                f"Cannot use {self.written(factor.expr)!r} in a formula: it is not an expression."
            ) from None
        for node in column_nodes(tree):
            node.id = self._names.get(node.id, node.id)
        return tree


def _is_bare(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name)


class Parsed(NamedTuple):
    """One side of a formula, with aliases for its names."""

    terms: SimpleFormula
    aliases: Aliases
    operators: Any  # formulaic's tree of them, which still shows what they cancelled
    is_response: bool


def parse_sides(text: str) -> tuple[Parsed | None, Parsed]:
    """Return the response, if there is one, and the terms."""
    if not isinstance(text, str) or len(text) > MAX_LENGTH:
        raise SpecificationError(f"A formula is text of at most {MAX_LENGTH:,} characters.")
    aliases = Aliases()
    try:
        code = aliases.hide(text)
        if _find_operator("|", code) is not None:
            refuse_nested_groups(text)
            raise SpecificationError(advice_on_bars(text))
        tilde = _find_operator("~", code)
        left, right = ("", code) if tilde is None else (code[:tilde], code[tilde + 1 :])
        response = _parse_side(left, aliases, True) if left.strip() else None
        return response, _parse_side(right, aliases, False)
    except SpecificationError:
        raise
    except (FormulaicError, SyntaxError, RecursionError, ValueError) as error:
        reason = aliases.written(str(error).splitlines()[0])
        raise SpecificationError(f"Cannot read the formula {text!r}: {reason}") from None


def parse(text: str) -> Parsed:
    """Parse terms that have no response."""
    response, terms = parse_sides(text)
    if response is not None:
        raise SpecificationError(f"Expected terms such as 'year + drug', with no '~': {text!r}")
    return terms


def _find_operator(symbol: str, code: str) -> int | None:
    for token in tokenize(code):
        if token.kind is Token.Kind.OPERATOR and symbol in token.token:
            return code.index(symbol, token.source_start)
    return None


def _parse_side(code: str, aliases: Aliases, is_response: bool) -> Parsed:
    # formulaic's parser runs the calls on the left of a ~ as Python, so it must never see one.
    if _find_operator("~", code) is not None:
        raise ValueError("it has more than one '~'.")
    parser = DefaultFormulaParser(include_intercept=not is_response)
    operators = parser.get_ast(code)
    _count_terms(operators)
    return Parsed(SimpleFormula(parser.get_terms(code).root), aliases, operators, is_response)


def advice_on_bars(text: str) -> str:
    """Restate lme4's (t | id) and nlme's ~ t | id."""
    bracketed = r"\+?\s*(?<![\w.])\(((?:[^|~()]|\([^|~()]*\))*)\|+[^|()]*\)"
    effects, rest = re.findall(bracketed, text), re.sub(bracketed, "", text)
    if not effects:
        effects, rest = [text.partition("|")[0].strip(" ~")], ""
    rest = re.sub(r"~\s*\+", "~", rest).strip()
    random = " + ".join(effect.strip() for effect in effects)
    if len(effects) > 1:
        # Separate brackets leave the intercept out of all but one.
        random = re.sub(r"\+ 0\s*\+", "+", random)
    if "~" in random or "|" in rest or (rest and "~" not in rest):
        return (
            f"Cannot use '|' in {text!r}. Random effects vary by subject, and go in a marker's "
            "`random=`. For 'or', write I((a > 1) | (b > 1))."
        )
    if rest.endswith("~"):
        rest += " 1"
    fix = f"Marker({rest!r}, random={random!r})" if rest else f"random={random!r}"
    if "||" in text or len(effects) > 1:
        return (
            f"{text!r} asks for uncorrelated or separate sets of random effects. For uncorrelated "
            f"ones by subject, write {fix}, and give JointModel random_effects='independent'. A "
            "group of subjects can have only an intercept, as in (1 | centre)."
        )
    return (
        "Random effects have their own argument, and vary by the id that Study names. In place "
        f"of {text!r}, write {fix}. A group of subjects can have an intercept: (1 | centre)."
    )


def refuse_nested_groups(text: str) -> None:
    quoted = [range(*match.span()) for match in _NAME.finditer(text) if not match["bare"]]
    for nested in _NESTED.finditer(text):
        if not any(nested.end("effects") in span for span in quoted):
            raise SpecificationError(_advice_on_nesting(text, nested))


def _advice_on_nesting(text: str, nested: re.Match[str]) -> str:
    """Restate groups within groups as a term for each, with a column for each combination."""
    columns: list[str] = []
    terms, code = [], ""
    # In a/b:c, each part between slashes adds a term, for all the columns so far.
    for written, then in re.findall(rf"({_COLUMN})\s*([/:]?)", nested["columns"]):
        columns.append(written.strip("`"))
        if then == ":":
            continue
        name = "_".join(columns)
        terms.append(f"(1 | {name})" if _is_bare(name) else f"(1 | `{name}`)")
        if len(columns) > 1:
            labels = " + '/' + ".join(f"subjects[{column!r}].astype(str)" for column in columns)
            code += f"    subjects[{name!r}] = {labels}\n"
    before, after = text[: nested.start()], text[nested.end() :]
    rewritten = before + " + ".join(terms) + after
    fix = f"Then write {rewritten!r}."
    if not nested[0].startswith("("):
        fix = f"Then add {rewritten!r} to the marker's formula, and not to `random=`."
    if (effects := nested["effects"].strip()) != "1":
        fix += f" A group has only an intercept. Subjects can have random={effects!r}."
    outer = " + ".join(terms[:-1]) or f"(1 | {columns[0]})"
    return (
        f"A group is named by one column, so {nested['columns']!r} needs a column of its own:\n"
        f"{code}{fix} But if {columns[-1]!r} is the subject's id, write {outer} in place of that "
        "term, as a marker's `random=` gives each subject its effects."
    )


def _count_terms(node: Any) -> float:
    """Bound the number of terms, and refuse too many before the parser tries to list them."""
    if not isinstance(node, ASTNode):
        return 1.0
    counts, symbol = [_count_terms(part) for part in node.args], node.operator.symbol
    count = sum(counts)
    if symbol in ("**", "^"):
        count = max(counts[0], 2) ** min(float(str(node.args[1])), 30)
    elif symbol in ("*", ":"):
        count = counts[0] * counts[1] + (count if symbol == "*" else 0)
    if count > MAX_TERMS:
        raise ValueError(f"it expands to more than {MAX_TERMS:,} terms.")
    return count


def misreadings(parsed: Parsed) -> Iterator[str]:
    """Explain each operator that looks like arithmetic, but that a formula would ignore."""
    written = parsed.aliases.written
    if parsed.is_response and isinstance(parsed.operators, ASTNode):
        yield "Arithmetic on a response goes inside I(...), as in 'I(y - y0) ~ t'."
    for node in _operations(parsed.operators):
        symbol, last = node.operator.symbol, node.args[-1]
        if symbol == "-" and _is_variable(last):
            before = [factor for part in node.args[:-1] for factor in _factors(part)]
            if last.token not in before:
                name = written(last.token)
                yield (
                    f"'- {name}' removes a term that is not there. To subtract, write "
                    f"I(... - {name})."
                )
        for factor, power in Counter(_multiplied(node)).items():
            if power > 1:
                name = written(factor)
                fix = f"For its power, write I({name} ** {power})."
                yield f"In a formula, {name} crossed with itself is only {name}. {fix}"


def _is_variable(node: Any) -> bool:
    return isinstance(node, Token) and node.kind is not Token.Kind.VALUE


def _operations(node: Any) -> Iterator[ASTNode]:
    pending = [node]
    while pending:
        if isinstance(node := pending.pop(), ASTNode):
            yield node
            pending += node.args


def _factors(node: Any) -> list[str]:
    parts = [node, *(part for operation in _operations(node) for part in operation.args)]
    return [part.token for part in parts if _is_variable(part)]


def _multiplied(node: Any) -> list[str]:
    """List the factors of a plain product, with repeats. A sum in brackets is left out."""
    if not isinstance(node, ASTNode):
        return [node.token] if _is_variable(node) else []
    if node.operator.symbol in ("*", ":"):
        return [factor for part in node.args for factor in _multiplied(part)]
    if node.operator.symbol in ("**", "^"):
        base, power = node.args
        # A power of several terms is R's way to ask for their interactions.
        if all(part.operator.symbol == ":" for part in _operations(base)):
            return _multiplied(base) * int(str(power))
    return []
