#include "report/secrets.h"

#include <fmt/format.h>

#include <array>
#include <list>

#include "report/pattern.h"

namespace lockstep::report {
namespace {

// In each pattern, the first group is what goes.

// How the tokens of well-known services begin.
constexpr std::string_view kTokenPrefix =
    R"(hf_|api_org_|gh[opsur]_|github_pat_|glpat-|sk-|[sr]k_(?:live|test)_|xox[a-z]-|xapp-|AIza|ya29\.|pypi-|)"
    R"(npm_|nvapi-|wandb_v1_|dckr_pat_|dapi|gsk_|r8_|hvs\.|tskey-|lsv2_)";

// How the names of secret settings end.
constexpr std::string_view kSecretName =
    R"((?:passw(?:or)?d|passphrase|[_.-]pass|[_.-]pwd|secret|token|credentials?|signature|)"
    R"((?:api|access|account|private|secret|auth|license|subscription)[_-]?key(?:[_-]?id)?))";

// A quoted value may hold blanks, span lines, and have lost its end. In JSON within JSON, quotes are escaped.
constexpr auto kQuotedValues = std::to_array<std::string_view>({
    R"(\\"([^\\]+))",
    R"((?:[bfr]|"")?"((?:[^"\\]|\\.)+))",
    R"((?:[bfr]|'')?'((?:[^'\\]|\\.)+))",
});
constexpr std::string_view kBareValue = R"(([^\s"'\\=<(\[{][^\s"']*))";

constexpr auto kShapes = std::to_array<std::string_view>({
    R"((?s)-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(.+?)(?:-----END|$))",
    R"(\b((?:AKIA|ASIA)(?:[A-Z0-9]{16}\b|[A-Z0-9]+(?:\.\.\.|$))))",  // AWS
    R"(\b(eyJ[\w-]{8,}(?:\.[\w-]*){0,4}))",                          // A JSON Web Token
    R"((?:hooks\.slack\.com/\w+|discord(?:app)?\.com/api/webhooks|\.office\.com/webhook\w*)/([^\s"']+))",
    // What comes before the host in a URL, and the same if it was cut before the @.
    R"(://([^\s/"'@:]*:\d*[^\s\d/"'@][^\s"']*|[^\s/"'@]+)@)",
    R"(://[\w.%+-]*:(\d*[A-Za-z!%*^_~][^\s/"'@]*)(?:\.\.\.|$))",
    R"(://[\w.%+-]*:(\d*[A-Za-z!%*^_~][^\s/"'@]*\.\.\.))",
    // In a query, by its name or its length.
    R"((?i)[?&;](?:[\w.-]*(?:sig|signature|token|key|keyid|key-pair-id|credential|policy|secret|password|hmac|auth)|code)=([^\s&"'<]+))",
    R"([?&][\w.-]+=([\w%+/=~-]{32,}))",
    R"((?i)\bauthorization\\?["']?\]?\s*[:=]\s*[bf]?\\?["']?(?:(?:bearer|basic|token|digest|negotiate)\s+)?([^\s"'\\{]{7,}))",
    R"((?i)\bbearer\s+([\w.~+/=-]*(?:\d|\.\.\.)[\w.~+/=-]*|[\w.~+/=-]{16,}))",
    R"((?i)\b(?:set-)?cookie["']?\s*:\s*["']?([^\s"'=]+=[^\n"']+))",
    R"(\bcurl\b.*?\s(?:-u|--user)[ =]["']?([^\s"':]+:[^\s"']+))",
    // A setting whose name says little, but whose value looks like a key.
    R"((?i)(?:\b|_)key["']?\s*[:=]\s*["']?([0-9a-f]{32,}|[0-9a-f]{8,}\.\.\.))",
    R"(\bwandb login (?:--\S+ )*([\w-]{16,}))",
});

// A tokenizer's, which tell what went wrong.
constexpr std::string_view kTokenOfAModel =
    R"((?i)(?:.*[^a-z])?(?:pad|eos|bos|unk|sep|cls|mask|next|last|first|start|end|stop|new|per|special|image|)"
    R"(unexpected|unknown|forward|backward)[ _-]?(?:token|pass))";

constexpr std::string_view kEmail =
    R"((?:^|[^\w.%+-])([\w.%+-]+(?:@|%40)[A-Za-z0-9][\w-]*(?:(?:\.[\w-]+)*\.[A-Za-z]{2,}\b|[\w.-]*\.\.\.)))";

std::string masked(const std::string& /*secret*/) {
  return "<secret>";
}

// Finds a setting's name with its value, and then the value within that.
class Setting {
 public:
  Setting(std::string_view separator, std::string_view value)
      : whole_(fmt::format(R"((?is)((?:[a-z]+ )?[\w.-]*{}{}{}))", kSecretName, separator, value)),
        name_(fmt::format(R"((?is)^(.*?{}){})", kSecretName, separator)),
        value_(fmt::format("(?is){}{}{}", kSecretName, separator, value)) {}

  std::string mask(const std::string& text) const {
    static const Pattern kHarmless(kTokenOfAModel);
    return whole_.replace(text, [&](const std::string& setting) {
      bool is_harmless = false;
      name_.find(setting, [&](const std::string& name) { is_harmless = kHarmless.matches(name); });
      return is_harmless ? setting : value_.replace(setting, [](const std::string& value) {
        return value.starts_with("None") || value.starts_with("True") || value.starts_with("False")
                   ? value
                   : masked(value);
      });
    });
  }

 private:
  Pattern whole_, name_, value_;
};

struct SecretPatterns {
  SecretPatterns() {
    for (const std::string_view shape : kShapes) shapes.emplace_back(shape);
    constexpr std::string_view kAssignment = R"(\\?["']?\]?(?:: ?str)?\s*(?::|==?|=>)\s*)";
    for (const std::string_view value : kQuotedValues) {
      quoted_settings.emplace_back(kAssignment, value);
      // As in setdefault("HF_TOKEN", "...") and ["--token", "..."].
      listed_settings.emplace_back(
          fmt::format(R"((?:\b[A-Z_]+(?i:{0})|--[\w-]*(?i:{0}))(?:["'],)?\s+{1})", kSecretName, value));
    }
    bare_settings.emplace_back(kAssignment, kBareValue);
    listed_settings.emplace_back(
        fmt::format(R"((?i)--(?:[\w-]*[_-])?{}\s+([^\s"'<-][^\s"']*))", kSecretName));
  }

  std::list<Pattern> shapes, listed_settings;
  std::list<Setting> quoted_settings, bare_settings;
  // A terminal may have broken it over lines.
  Pattern token{fmt::format(
      R"((?:^|[^A-Za-z0-9]|\\n|%3D)((?:{})[\w-]+(?:\r?\n[\w-]{{8,}})*(?:\.\.\.|\n?$)?))", kTokenPrefix)};
  // Names such as hf_hub_download begin like tokens, but have no long or mixed run of letters and digits.
  Pattern random_part{R"((?s).*(?:[A-Za-z0-9]{20}|[a-z0-9][A-Z][a-z0-9]*[A-Z0-9]|\d{8}).*)"};
  Pattern cut_token{fmt::format(R"((?:{})(?:[A-Za-z0-9]+|[\w-]*[A-Z0-9][\w-]*)\.\.\.)", kTokenPrefix)};
  Pattern email{kEmail};
  Pattern string_or_comment{R"(("(?:[^"\\]|\\.)*"?|'(?:[^'\\]|\\.)*'?|#.*|//.*))"};
};

const SecretPatterns& secret_patterns() {
  static const SecretPatterns compiled;
  return compiled;
}

std::string without_tokens(const std::string& text) {
  const SecretPatterns& patterns = secret_patterns();
  return patterns.token.replace(text, [&](const std::string& token) {
    return patterns.random_part.matches(token) || patterns.cut_token.matches(token) ? masked(token) : token;
  });
}

std::string without_quoted_settings(std::string text) {
  for (const Setting& setting : secret_patterns().quoted_settings) text = setting.mask(text);
  for (const Pattern& setting : secret_patterns().listed_settings) text = setting.replace(text, masked);
  return text;
}

std::string without_shapes(std::string text) {
  for (const Pattern& shape : secret_patterns().shapes) text = shape.replace(text, masked);
  return without_tokens(text);
}

}  // namespace

std::string without_secrets(std::string text) {
  text = without_quoted_settings(without_shapes(std::move(text)));
  for (const Setting& setting : secret_patterns().bare_settings) text = setting.mask(text);
  return secret_patterns().email.replace(text, [](const std::string& address) {
    // Programs that sign their lines so, and git's own user.
    for (const char* program : {"git@", "pdsh@", "mpiexec@"}) {
      if (address.starts_with(program)) return address;
    }
    return std::string("<email>");
  });
}

std::string code_without_secrets(const std::string& line) {
  return secret_patterns().string_or_comment.replace(
      without_quoted_settings(without_shapes(line)), [](const std::string& part) {
        // Without its last quote, which would seem to open the value in "password: ".
        const std::size_t end =
            part.size() > 1 && part.back() == part.front() ? part.size() - 1 : part.size();
        return without_secrets(part.substr(0, end)) + part.substr(end);
      });
}

}  // namespace lockstep::report
